_target_: gradgauge.scenarios.pinn.case
sizes:
  small: {points: 1024, width: 64}
  large: {points: 16384, width: 128}
probes: [first_order, second_order, switch, reshape, reload]
default_cells:
  eager: [first_order]
  aot_eager: [first_order]
  inductor_traced_autograd: [first_order]
  make_fx: [first_order]
  joint_eager: [first_order]
  joint_inductor: [first_order]
