_target_: gradgauge.scenarios.pinn.beam
summary: A physics-informed network whose loss holds a fourth derivative.
for_use: training
by_default: false
sizes:
  small: {points: 256, width: 32, depth: 2}
  large: {points: 4096, width: 100, depth: 5}  # the 100 units of Raissi's Schrödinger PINN
default_cells: [eager, inductor_traced_autograd, make_fx_inductor, joint_inductor]
