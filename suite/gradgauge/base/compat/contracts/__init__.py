"""What gradgauge assumes of torch, as tests that each take about a second and need no compiler.

`python -m gradgauge.base.compat.contracts` runs them. A contract's name states the assumption. Each runs in a
process of its own, so it may patch torch for good.
"""
