"""The harness's own cost and noise: eager against itself, and a forked cell against a fresh process."""

import subprocess
import sys
from functools import partial

from gradgauge.catalog.sources import resolve_source
from gradgauge.runner import jobs
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.specs import BackendSpec, CaseSpec
from gradgauge.runner.timing import race, stretches_for_each, timed
from gradgauge.runner.worker import Returned

RUNS = 20


def noise_floor(isolation: Isolation, scenario: str) -> None:
    case, eager = CaseSpec(resolve_source(scenario), "auto"), BackendSpec.named("eager")
    job = partial(
        jobs.time_step, case, eager, seconds=1.0, stretches=stretches_for_each(1), first_compile=0.0
    )
    errors = []
    for _ in range(RUNS):
        outcome = isolation.run(scenario, job)
        assert isinstance(outcome, Returned), outcome
        errors.append(abs(outcome.value[0]["speedup"] - 1))
    within = sum(error <= 0.01 for error in errors)
    print(
        f"{scenario}: eager against itself is within 1% in {within} runs of {RUNS}; worst {max(errors):.2%}"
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
    for name in sys.argv[1:] or ["forces"]:
        noise_floor(workers, name)
