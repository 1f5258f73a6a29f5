_target_: gradgauge.scenarios.force_training.case
sizes:
  small: {atoms: 64, width: 32, layers: 2}
  large: {atoms: 512, width: 64, layers: 3}
probes: [first_order, second_order, switch, reshape, reload]
default_cells:
  eager: [first_order, second_order]
  jit_script: [first_order, second_order]
  aot_eager: [first_order]
  inductor_traced_autograd: [first_order]
  make_fx: [first_order]
  joint_inductor: [first_order]
cuda_cells:
  joint_tensorrt: [first_order]
