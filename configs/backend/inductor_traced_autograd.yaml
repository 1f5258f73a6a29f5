_target_: gradgauge.backends.dynamo.TracedAutograd
backend: inductor
