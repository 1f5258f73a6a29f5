"""What the rewrites gain on nested derivatives, against the make_fx recipe.

    python benchmarks/claims/rewrites.py [pinn] [laplacian] [beam]

Each figure is the median ratio of alternating training steps at the scenario's large size, on one thread.
"""

import sys

import torch

from gradgauge.catalog import Catalog
from gradgauge.matrix.composition import compose_settings
from gradgauge.matrix.plan import plan
from gradgauge.runner.specs import BackendSpec
from gradgauge.runner.timed_step import TimedStep
from gradgauge.runner.timing import race

OURS = {"with eager's matrix library": {"times_products": False}, "by default": {}}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for scenario in sys.argv[1:] or ("pinn", "laplacian", "beam"):
        overrides = [f"scenarios={scenario}", "size=large", "device=cpu", "backends=joint_inductor"]
        (pairing,) = plan(compose_settings(overrides, Catalog()), Catalog())
        prepared = pairing.case.prepare()
        recipe = TimedStep.of(prepared, BackendSpec.named("make_fx_inductor").build())
        for label, options in OURS.items():
            result = race(
                recipe, TimedStep.of(prepared, BackendSpec.named("joint_inductor", options).build())
            )
            low, high = result.interval
            print(f"{scenario}, {label}: {result.speedup:.2f} ({low:.2f} to {high:.2f})", flush=True)
