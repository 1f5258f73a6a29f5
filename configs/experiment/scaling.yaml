# @package _global_
# How the speed-up and the compile time change with the size of the problem.
scenarios: [forces, pinn, per_sample, warmup_switch]
variants: distinct_boxes
probes: first_order
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      size: small,large
      backend: eager,inductor,joint_inductor
