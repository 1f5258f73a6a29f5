_target_: gradgauge.scenarios.forces.case
summary: A message-passing potential that returns its energy and, by autograd.grad, the forces.
for_use: deployment
sizes:
  small: {atoms: 64, width: 32, layers: 2}
  large: {atoms: 512, width: 128, layers: 3}  # the 128 features of SchNet on QM9
probes: [first_order, second_order, switch, reshape, reload, layout]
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
