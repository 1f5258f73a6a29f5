# fuser0. It runs only under the executor that came before profiling.
_target_: gradgauge.backends.fusers.Fuser
switches:
  profiling_executor: false
  profiling_mode: false
  nnc: false
  fuse_on_cpu: true
  fuse_on_gpu: true
  legacy_on_cpu: true
