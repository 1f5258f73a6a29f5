_target_: gradgauge.backends.eager.Eager
