_target_: gradgauge.scenarios.per_sample.case
sizes:
  small: {samples: 32, length: 16, width: 32}
  large: {samples: 128, length: 64, width: 128}
default_cells:
  eager: [first_order, reshape]
  aot_eager: [first_order]
  inductor: [first_order]
cuda_cells:
  inductor_cudagraphs: [first_order]
studies:
  - _target_: gradgauge.scenarios.per_sample.against_a_loop
    backends: [eager, inductor]
