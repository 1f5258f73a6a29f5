"""How often `gradgauge compare` finds a planted slowdown, and how often it reports one that is not there.

    python benchmarks/claims/compare.py [SCENARIO] [--trials 20] [--percent 3] [--timing-seconds 1]

A trial is three real timings, each in its own process: old, the same again, and one with the slowdown.
The three come from different fork servers, which are replaced every few trials.
"""

import argparse
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import Any

from torch.autograd import Variable

from gradgauge.backends.base import Compiled
from gradgauge.backends.eager import Eager
from gradgauge.base.objects import pytree
from gradgauge.results import Results
from gradgauge.results.comparison import compare
from gradgauge.runner.catalog.sources import resolve_source
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.schedule import Schedule
from gradgauge.runner.specs import DEFAULT_TIMEOUT, BackendSpec, CaseSpec, Pairing

_TRIALS_PER_SERVER = 5


class Slowed(Eager):
    """Eager, and then a busy wait for a share of what the step took.

    The wait comes last: before the step it would cool the processor's caches, and cost more than its share.
    """

    def __init__(self, share: float) -> None:
        self._share = share

    def compile(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Compiled:
        def slowed(*args: Any, **kwargs: Any) -> Any:
            wait = partial(self._wait, time.perf_counter())
            result = fn(*args, **kwargs)
            if outputs := [tensor for tensor in pytree.tensors(result) if tensor.requires_grad]:
                outputs[0].register_hook(lambda _: Variable._execution_engine.queue_callback(wait))
            else:
                wait()
            return result

        return Compiled(slowed)

    def _wait(self, started: float) -> None:
        until = started + (time.perf_counter() - started) * (1 + self._share)
        while time.perf_counter() < until:
            pass


def timings(case: CaseSpec, share: float, seconds: float, count: int) -> list[Results]:
    os.environ["GRADGAUGE_BATCH"] = str(time.time_ns())  # a changed environment gets a new fork server
    pairing = Pairing(case, BackendSpec("planted", own=partial(Slowed, share)), probes=())
    return [Schedule(Isolation(DEFAULT_TIMEOUT), 1, seconds).run([pairing]) for _ in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", nargs="?", default="forces")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--percent", type=float, default=3.0)
    parser.add_argument("--timing-seconds", type=float, default=1.0)
    arguments = parser.parse_args()
    case = CaseSpec(resolve_source(arguments.scenario), "cpu")
    found = alarms = 0
    slowdowns = []
    print("   step  rounds  identical  planted  noise")
    for first in range(0, arguments.trials, _TRIALS_PER_SERVER):
        count = min(_TRIALS_PER_SERVER, arguments.trials - first)
        shares = (0.0, 0.0, arguments.percent / 100)
        batches = [timings(case, share, arguments.timing_seconds, count) for share in shares]
        for old, same, slower in zip(*batches, strict=True):
            unchanged, planted = compare(old, same), compare(old, slower)
            alarms += bool(unchanged.speeds or unchanged.drifts)
            found += bool(planted.regressions)
            before, again, after = (run.timings[0] for run in (old, same, slower))
            slowdowns.append(before.speedup / after.speedup - 1)
            print(
                f"{before.seconds * 1e3:5.2f}ms {before.rounds:7} {before.speedup / again.speedup - 1:+10.2%}"
                f" {slowdowns[-1]:+8.2%} {planted.noise[0]:6.2%}",
                flush=True,
            )
    print(f"The planted slowdown measures {median(slowdowns):.2%} in the median.")
    print(f"Found the planted {arguments.percent:g}% in {found} of {arguments.trials} trials.")
    print(f"Reported a change between identical runs in {alarms} of {arguments.trials}.")


if __name__ == "__main__":
    main()
