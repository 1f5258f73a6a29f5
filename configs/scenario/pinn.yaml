_target_: gradgauge.scenarios.pinn.case
summary: A physics-informed network whose loss holds a Laplacian in two dimensions.
for_use: training
sizes:
  small: {points: 1024, width: 64}
  large: {points: 8192, width: 100, depth: 5}  # the 100 units of Raissi's Schrödinger PINN
probes: [first_order, second_order, switch, reshape, reload, layout, state, training, autocast]
default_cells:
  eager: [first_order]
  aot_eager: [first_order]
  inductor_traced_autograd: [first_order]
  make_fx: [first_order]
  joint_eager: [first_order]
  joint_inductor: [first_order]
