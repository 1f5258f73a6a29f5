_target_: gradgauge.scenarios.pinn.case
summary: A physics-informed network whose loss holds a Laplacian in ten dimensions.
for_use: training
by_default: false
dimensions: 10
sizes:
  small: {points: 256, width: 32}
  large: {points: 4096, width: 100, depth: 5}  # the 100 units of Raissi's Schrödinger PINN
default_cells: [eager, inductor_traced_autograd, make_fx_inductor, joint_inductor]
