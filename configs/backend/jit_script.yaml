_target_: gradgauge.backends.torchscript.Script
