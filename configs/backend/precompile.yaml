_target_: gradgauge.backends.precompile.Precompile
