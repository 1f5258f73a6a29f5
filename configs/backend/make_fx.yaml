_target_: gradgauge.backends.replay.MakeFx
