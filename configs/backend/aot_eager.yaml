_target_: gradgauge.backends.dynamo.TorchCompile
backend: aot_eager
