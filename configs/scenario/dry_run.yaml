# The partition scenario for the default run, on an engine that `make run` installs.
_target_: gradgauge.scenarios.partition.case
summary: How force_training would be split for ONNX Runtime.
model: force_training
engine: onnxruntime
route: joint
timed: false
probes: [first_order]
default_cells:
  eager: [first_order]
studies:
  - _target_: gradgauge.scenarios.partition.split
    backends: [eager]
