# fuser3. It fuses only where no gradient is needed.
_target_: gradgauge.backends.fusers.Fuser
switches:
  nnc: false
  onednn: true
