"""Our compiler against the make_fx recipe: the time to the first training step, and the steps after it.

    python benchmarks/claims/rewrites.py [pinn] [laplacian] [beam] [mace] ...

Each case has its large size and one thread. The caches hold only what any first build leaves there.
A speed is the median ratio of alternating steps. The PINNs also run with eager's matrix library.
"""

import os
import sys
import tempfile

import torch

from gradgauge.matrix.composition import compose_settings
from gradgauge.matrix.plan import plan
from gradgauge.runner.catalog import Catalog
from gradgauge.runner.specs import BackendSpec
from gradgauge.runner.timed_step import TimedStep
from gradgauge.runner.timing import race

REWRITTEN = ("pinn", "laplacian", "beam")

if __name__ == "__main__":
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = (cache := tempfile.TemporaryDirectory()).name
    torch.set_num_threads(1)
    torch.compile(torch.sin)(torch.ones(64))
    for scenario in sys.argv[1:] or REWRITTEN:
        overrides = [f"scenarios={scenario}", "size=large", "device=cpu", "backends=joint_inductor"]
        (pairing,) = plan(compose_settings(overrides, Catalog()), Catalog())
        prepared = pairing.case.prepare()
        recipe = TimedStep.of(prepared, BackendSpec.named("make_fx_inductor").build())
        for options in ({}, {"times_products": False})[: 1 + (scenario in REWRITTEN)]:
            ours = TimedStep.of(prepared, BackendSpec.named("joint_inductor", options).build())
            result = race(recipe, ours)
            low, high = result.interval
            print(
                f"{scenario} {options or 'by default'}: {result.speedup:.2f} times as fast ({low:.2f} to "
                f"{high:.2f}), after {ours.compile_seconds:.0f} s against {recipe.compile_seconds:.0f} s",
                flush=True,
            )
