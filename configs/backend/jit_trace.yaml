_target_: gradgauge.backends.torchscript.Trace
