_target_: gradgauge.scenarios.forces.calculator
summary: The forces of a potential whose weights are frozen, as in molecular dynamics.
for_use: deployment
by_default: false
sizes:
  small: {atoms: 64, width: 32, layers: 2}
  large: {atoms: 512, width: 128, layers: 3}  # the 128 features of SchNet on QM9
default_cells: [eager, inductor, make_fx_inductor, aot_inductor, joint_inductor]
