_target_: gradgauge.scenarios.force_training.case
summary: A message-passing potential with a loss on its forces, so a second derivative.
for_use: training
sizes:
  small: {atoms: 64, width: 32, layers: 2}
  large: {atoms: 512, width: 128, layers: 3}  # the 128 features of SchNet on QM9
probes: [first_order, second_order, switch, reshape, reload, layout, state, training, autocast]
default_cells:
  eager: [first_order, second_order]
  jit_script: [first_order, second_order]
  aot_eager: [first_order]
  inductor_traced_autograd: [first_order]
  make_fx: [first_order]
  joint_inductor: [first_order]
cuda_cells:
  joint_tensorrt: [first_order]
