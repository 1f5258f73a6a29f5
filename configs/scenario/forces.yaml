_target_: gradgauge.scenarios.forces.case
sizes:
  small: {atoms: 64, width: 32, layers: 2}
  large: {atoms: 512, width: 64, layers: 3}
probes: [first_order, second_order, switch, reshape, reload]
default_cells:
  eager: [first_order, reshape]
  jit_script: [first_order, reshape, reload]
  aot_eager: [first_order, reshape]
  inductor: [first_order]
  inductor_traced_autograd: [first_order]
  joint_inductor: [first_order]
  joint_onnxruntime: [first_order]
cuda_cells:
  tensorrt: [first_order]
  tensorrt_aot: [first_order]
  joint_tensorrt: [first_order, reshape]
