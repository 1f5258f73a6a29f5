_target_: gradgauge.backends.tensorrt.TensorRTBackend
# Verdicts are about gradients, not about rounding.
disable_tf32: true
