# @package _global_
# Whether each backend stays within rounding, and what it gains, in each floating-point type.
scenarios: [custom_backward, warmup_switch]
variants: [function, distinct_boxes]
probes: first_order
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dtype: float64,float32,bfloat16,float16
      backend: eager,jit_script,aot_eager,inductor
