_target_: gradgauge.backends.dynamo.TorchCompile
backend: inductor
