# @package _global_
# Every scenario through every backend, with each probe that suits it.
scenarios: all
backends: all
