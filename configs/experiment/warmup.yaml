# @package _global_
# How many calls it takes before a switch of requires_grad goes wrong, or leaves the step slower.
scenarios: warmup_switch
probes: switch
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      warmup: 1,2,3,5,10
      backend: jit_script,fuser_legacy,aot_eager
