_target_: gradgauge.scenarios.per_sample.case
summary: Per-sample gradients of a transformer block, by vmap(grad).
for_use: per-sample
sizes:
  small: {samples: 32, length: 16, width: 32}
  large: {samples: 32, length: 128, width: 256}  # the width of BERT-Mini
default_cells:
  eager: [first_order, reshape]
  aot_eager: [first_order]
  inductor: [first_order]
cuda_cells:
  inductor_cudagraphs: [first_order]
studies:
  - _target_: gradgauge.scenarios.per_sample.against_a_loop
    backends: [eager, inductor]
