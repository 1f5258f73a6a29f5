_target_: gradgauge.scenarios.partition.case
summary: How a model would be split for an engine.
model: force_training  # a scenario, or a case file
engine: tensorrt
route: joint
partitioner: fast
min_block_size: null  # null leaves it to the route
torch_executed_ops: []
build: false
by_default: false
timed: false
probes: [first_order]
default_cells:
  eager: [first_order]
studies:
  - _target_: gradgauge.scenarios.partition.split
    backends: [eager]
