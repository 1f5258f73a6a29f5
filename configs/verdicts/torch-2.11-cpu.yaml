pinn:
  make_fx: {first_order: wrong}
warmup_switch/distinct_boxes:
  jit_script: {first_order: ok, switch: spurious}
warmup_switch/identical_boxes:
  jit_script: {first_order: wrong}
