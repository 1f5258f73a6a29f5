_target_: gradgauge.backends.compiled_autograd.CompiledAutograd
backend: inductor
