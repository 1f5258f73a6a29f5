_target_: gradgauge.backends.aot_inductor.AotInductor
