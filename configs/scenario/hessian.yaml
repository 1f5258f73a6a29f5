_target_: gradgauge.scenarios.pinn.hessian
summary: The Hessian of a frozen network at each point, by torch.func.hessian.
for_use: deployment
by_default: false
dimensions: 10
sizes:
  small: {points: 64, width: 32, depth: 2}
  large: {points: 4096, width: 100, depth: 5}  # the 100 units of Raissi's Schrödinger PINN
default_cells: [eager, inductor, make_fx_inductor, aot_inductor, joint_inductor]
