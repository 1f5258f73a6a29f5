_target_: gradgauge.scenarios.custom_backward.case
summary: A masked autoregressive flow whose activation works in place, and has a backward of its own.
for_use: training
sizes:
  small: {samples: 1024, features: 8, width: 128, depth: 4}
  large: {samples: 2048, features: 21, width: 512, depth: 6}  # the width of MAF on HEPMASS
variants:
  function: {written_as: function}
  library_op: {written_as: library_op}
  cpp_op: {written_as: cpp_op}
# Eager itself refuses all three under torch.func.
probes: [first_order, second_order, switch, reshape, reload, layout, state, training, autocast]
default_cells:
  eager: [first_order]
  jit_script: [first_order, reload]
  inductor: [first_order]
studies:
  - _target_: gradgauge.scenarios.custom_backward.memory_saved
    backends: [eager]
