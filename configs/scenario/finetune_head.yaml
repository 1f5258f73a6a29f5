_target_: gradgauge.scenarios.finetune_head.case
summary: A trained head on a frozen convolutional trunk.
for_use: training
sizes:
  small: {images: 4, pixels: 64}
  large: {images: 8, pixels: 224}  # ResNet-18 on ImageNet
default_cells:
  eager: [first_order]
  jit_trace: [first_order]
  inductor: [first_order]
  hybrid_onnxruntime: [first_order]
cuda_cells:
  tensorrt: [first_order]
  tensorrt_aot: [first_order]
  hybrid_tensorrt: [first_order]
  inductor_cudagraphs: [first_order]
