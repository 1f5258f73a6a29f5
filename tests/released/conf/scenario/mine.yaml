_target_: users_own.case
depth: 2
sizes:
  small: {width: 3}
probes: [first_order]
default_cells:
  traced: [first_order]
studies:
  - _target_: users_own.width_of
    backends: [traced]
