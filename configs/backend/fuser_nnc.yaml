# fuser1. Without LLVM in the wheel, its CPU kernels run in a slow interpreter.
_target_: gradgauge.backends.fusers.Fuser
switches:
  nnc: true
  nnc_needs_llvm: false
  fuse_on_cpu: true
  fuse_on_gpu: true
