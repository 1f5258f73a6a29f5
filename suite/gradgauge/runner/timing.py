"""Speed as a ratio, from single calls that alternate in one process.

Whatever slows the machine then slows both sides of a round alike, and the median ignores the rest.
"""

import gc
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

Timed = Callable[[], float]

_FEWEST_ROUNDS = 6  # with fewer, no pair of rounds bounds the median at 95%
_MOST_ROUNDS = 5000
_Z_95 = 1.96


@dataclass(frozen=True)
class Race:
    """How many times faster the contender is than the baseline, with a 95% interval."""

    speedup: float
    interval: tuple[float, float]
    baseline_seconds: float
    contender_seconds: float
    rounds: int


def timed(work: Callable[[], object]) -> Timed:
    def run() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return run


def race(baseline: Timed, contender: Timed, seconds: float = 1.0) -> Race:
    """Each side runs once and returns its own duration, so that it can leave its set-up out."""
    pairs: list[tuple[float, float]] = []
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        deadline = time.perf_counter() + seconds
        while len(pairs) < _FEWEST_ROUNDS or (time.perf_counter() < deadline and len(pairs) < _MOST_ROUNDS):
            # A round runs both orders, since a call that follows its own kind finds the caches warm.
            first, second, third, fourth = baseline(), contender(), contender(), baseline()
            pairs.append(((first + fourth) / 2, (second + third) / 2))
            gc.collect(0)
    finally:
        if was_collecting:
            gc.enable()
    ratios = sorted(theirs / ours for theirs, ours in pairs)
    # The order statistics that bound a median, whatever the distribution.
    outside = max(0, math.floor((len(ratios) - _Z_95 * math.sqrt(len(ratios)) - 1) / 2))
    return Race(
        speedup=median(ratios),
        interval=(ratios[outside], ratios[-1 - outside]),
        baseline_seconds=median(theirs for theirs, _ in pairs),
        contender_seconds=median(ours for _, ours in pairs),
        rounds=len(pairs),
    )
