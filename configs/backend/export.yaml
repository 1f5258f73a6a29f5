_target_: gradgauge.backends.replay.Export
