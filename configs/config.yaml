defaults:
  - _self_
  - optional experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# Each is a name, a list of names or `all`. On the command line, the singular means the same.
# Without them: every scenario that has default cells, and those cells.
scenarios: null
backends: null
probes: null
variants: null

size: small
dtype: float32
seed: 0
device: auto
torch: null  # releases to run under, as in [2.8, "2.10"]; null is the running one
warmup: null  # calls before a switch; null leaves it to the scenario

scenario_options: {}  # set as scenario.KEY=VALUE
backend_options: {}  # set as backend.KEY=VALUE
inline_scenarios: {}  # scenarios that an experiment defines for itself

timing: true
timing_seconds: 1.0
timeout: 900  # seconds for each cell
workers: null  # cells at once; null is one for each core, up to four
threads: null  # torch threads in each cell and timing; null shares the cores out

output: null  # a new folder under outputs/
resume: null  # keep the rows that `output` already holds; null does so only in a sweep
expected: null  # a file of expected verdicts; null is the built-in one for this torch and device
record: false  # write this run's verdicts into that file

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    subdir: .  # jobs write only to `output`; the launcher's own files go to its hydra/
  job:
    name: gradgauge
    chdir: false
