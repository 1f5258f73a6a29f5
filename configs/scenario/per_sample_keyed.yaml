_target_: gradgauge.scenarios.per_sample_keyed.case
summary: The gradient for one key of a TensorDict that also holds integer and unrelated leaves.
for_use: per-sample
sizes:
  small: {samples: 32, atoms: 16, width: 32}
  large: {samples: 256, atoms: 64, width: 128}  # the 128 features of SchNet on QM9
variants:
  one_key: {key: distances}
  forces: {key: positions}
  grad_of_vmap: {key: distances, grad_outside: true}
default_cells:
  eager: [first_order]
  aot_eager: [first_order]
  inductor: [first_order]
studies:
  - _target_: gradgauge.scenarios.per_sample_keyed.cost_of_unrelated_leaves
    backends: [eager]
