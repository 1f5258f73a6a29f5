_target_: gradgauge.scenarios.warmup_switch.case
summary: Box IoU, which is all elementwise, with requires_grad flipped after ten calls.
for_use: training
sizes:
  small: {rows: 100, columns: 1000}
  large: {rows: 1000, columns: 1000}  # the 1,000 proposals of Faster R-CNN with FPN, for each of 1,000 images
variants:
  distinct_boxes: {}
  identical_boxes:
    identical_boxes: true
    rows: 4
    columns: 16
    default_cells:
      eager: [first_order]
      jit_script: [first_order]
      aot_eager: [first_order]
  # Without LLVM, NNC interprets its kernels at about a millisecond for each box.
  few_boxes:
    rows: 4
    columns: 16
    default_cells:
      eager: [first_order]
      fuser_nnc: [first_order]
warmup: 10
default_cells:
  eager: [first_order, switch]
  jit_script: [first_order, switch]
  fuser_legacy: [first_order, switch]
  aot_eager: [vmap_grad]
  inductor: [first_order, switch]
  joint_inductor: [first_order]
studies:
  - _target_: gradgauge.scenarios.warmup_switch.wasted_intermediates
    backends: [jit_script, fuser_legacy, inductor]
    warmup: ${warmup}
