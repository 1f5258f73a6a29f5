# fuser2.
_target_: gradgauge.backends.fusers.Fuser
switches:
  nnc: false
  nvfuser: true
