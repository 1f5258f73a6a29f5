_target_: gradgauge.scenarios.custom_backward.case
sizes:
  small: {samples: 1024, features: 8, width: 128, depth: 4}
  large: {samples: 8192, features: 32, width: 512, depth: 6}
variants:
  function: {written_as: function}
  library_op: {written_as: library_op}
  cpp_op: {written_as: cpp_op}
# Eager itself refuses all three under torch.func.
probes: [first_order, second_order, switch, reshape, reload]
default_cells:
  eager: [first_order]
  jit_script: [first_order, reload]
  inductor: [first_order]
studies:
  - _target_: gradgauge.scenarios.custom_backward.memory_saved
    backends: [eager]
