"""The harness's own cost and noise: eager against itself, and a forked cell against a fresh process.

python benchmarks/claims/harness.py
"""

import subprocess
import sys
from functools import partial
from statistics import median

from gradgauge.matrix.composition import compose_settings
from gradgauge.matrix.plan import plan
from gradgauge.results.rows import BASELINE
from gradgauge.runner import jobs
from gradgauge.runner.catalog import Catalog
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.timing import race, stretches_for_each, timed
from gradgauge.runner.worker import Returned

RUNS = 10


def noise_floor(isolation: Isolation) -> None:
    """Each of the default run's eager rows, with the time that it gets there."""
    settings = compose_settings([], catalog := Catalog())
    pairings = [each for each in plan(settings, catalog) if each.timed]
    seconds, stretches = settings.timing_seconds, stretches_for_each(len(pairings))
    errors: list[float] = []
    for pairing in (each for each in pairings if each.backend.name == BASELINE):
        job = partial(jobs.time_step, pairing.case, pairing.backend, seconds, stretches, 0.0)
        for _ in range(RUNS):
            outcome = isolation.run("timing", job)
            assert isinstance(outcome, Returned), outcome
            errors.append(abs(outcome.value[0]["speedup"] - 1))
        report(f"{pairing.case.source.name} {pairing.case.labels.get('variant', '')}", errors[-RUNS:])
    report("all", errors)


def report(name: str, errors: list[float]) -> None:
    print(
        f"{name.strip()}: within 1% in {sum(error <= 0.01 for error in errors)} of {len(errors)}; "
        f"median {median(errors):.2%}, worst {max(errors):.2%}",
        flush=True,
    )


def isolation_cost(isolation: Isolation) -> None:
    isolation.run("start", int)
    fresh = partial(subprocess.run, [sys.executable, "-c", "import torch"], check=True)
    result = race(timed(fresh), timed(partial(isolation.run, "nothing", int)), seconds=0)
    print(
        f"isolating a cell takes {result.contender_seconds:.3f} s: {1 / result.speedup:.3f} of the "
        f"{result.baseline_seconds:.2f} s that a fresh process needs just to import torch"
    )


if __name__ == "__main__":
    workers = Isolation(timeout=300)
    isolation_cost(workers)
    noise_floor(workers)
