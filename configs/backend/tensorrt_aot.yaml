_target_: gradgauge.backends.tensorrt.TensorRTBackend
# Despite its name, this only sends the model through AOTAutograd, which also converts the backward.
use_distributed_mode_trace: true
disable_tf32: true
