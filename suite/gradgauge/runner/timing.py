"""Speed as a ratio, from single calls that alternate in one process.

Whatever slows the machine then slows both sides of a round alike, and the median ignores the rest.
"""

import gc
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

Timed = Callable[[], float]

_FEWEST_ROUNDS = 6  # with fewer, no pair of rounds bounds the median at 95%
_ROUNDS_PAST_AN_OUTLIER = 9  # with fewer, the interval reaches the slowest and the quickest round
_MOST_ROUNDS = 5000
_USUAL_STRETCHES, _MOST_STRETCHES, _STRETCHES_OF_A_RUN = 3, 20, 120
# Widths of an interval. Between two runs, a change of 3% shows surely at the second, and often at the third.
_NARROW, _ENOUGH, _USEFUL = 0.008, 0.013, 0.02
_GARBAGE = 10_000
_Z_95 = 1.96
_Z_SWAY = 1.5


@dataclass(frozen=True)
class Race:
    """How many times faster the contender is than the baseline, with a 95% interval.

    Attributes:
        sway: The share by which that differs between the quickest and the slowest third of the rounds,
            beyond chance. Another run may meet more of either kind, which the interval cannot foresee.
    """

    speedup: float
    interval: tuple[float, float]
    baseline_seconds: float
    contender_seconds: float
    rounds: int
    sway: float


def timed(work: Callable[[], object]) -> Timed:
    def run() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return run


def stretches_for_each(timings: int) -> int:
    """A run with few timings can afford to outlast a noisy machine."""
    return max(_USUAL_STRETCHES, min(_MOST_STRETCHES, _STRETCHES_OF_A_RUN // timings))


def race(baseline: Timed, contender: Timed, seconds: float = 1.0, stretches: int = _USUAL_STRETCHES) -> Race:
    """Times up to `stretches` of `seconds` each.

    Each side runs once and returns its own duration, so that it can leave its set-up out.
    """
    pairs: list[tuple[float, float]] = []
    chance = random.Random(0)
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        for done in range(1, stretches + 1):
            deadline = time.perf_counter() + seconds
            fewest = _FEWEST_ROUNDS if done == 1 else _ROUNDS_PAST_AN_OUTLIER
            while len(pairs) < fewest or (time.perf_counter() < deadline and len(pairs) < _MOST_ROUNDS):
                # The sides swap places at random, so that no rhythm of the allocator's can favour one.
                swapped = chance.random() < 0.5
                pairs.append(_round(contender, baseline)[::-1] if swapped else _round(baseline, contender))
            result = _summary(pairs)
            if not _is_worth_more(result, done, stretches):
                break
    finally:
        if was_collecting:
            gc.enable()
    return result


def _is_worth_more(result: Race, done: int, stretches: int) -> bool:
    width = result.interval[1] / result.interval[0] - 1
    if done < _USUAL_STRETCHES:
        return width > _NARROW
    return width > _ENOUGH and width * math.sqrt(done / stretches) < _USEFUL


def _round(outer: Timed, inner: Timed) -> tuple[float, float]:
    """Both orders, since a call that follows its own kind finds the caches warm."""
    first, second, third, fourth = outer(), inner(), inner(), outer()
    if gc.get_count()[0] > _GARBAGE:
        gc.collect(0)
    return (first + fourth) / 2, (second + third) / 2


def _median_ratio(pairs: list[tuple[float, float]]) -> tuple[float, tuple[float, float]]:
    ratios = sorted(theirs / ours for theirs, ours in pairs)
    # The order statistics that bound a median, whatever the distribution.
    outside = max(0, math.floor((len(ratios) - _Z_95 * math.sqrt(len(ratios)) - 1) / 2))
    return median(ratios), (ratios[outside], ratios[-1 - outside])


def _sway(pairs: list[tuple[float, float]]) -> float:
    by_pace, third = sorted(pairs, key=math.prod), len(pairs) // 3
    (quick, first), (slow, second) = _median_ratio(by_pace[:third]), _median_ratio(by_pace[-third:])
    error = math.hypot(*(math.log(high / low) for low, high in (first, second))) / (2 * _Z_95)
    return math.expm1(max(0.0, abs(math.log(quick / slow)) - _Z_SWAY * error))


def _summary(pairs: list[tuple[float, float]]) -> Race:
    speedup, interval = _median_ratio(pairs)
    # Each side's own median may come from another round, and their ratio would then contradict the speed-up.
    seconds = median(ours for _, ours in pairs)
    return Race(
        speedup,
        interval,
        baseline_seconds=seconds * speedup,
        contender_seconds=seconds,
        rounds=len(pairs),
        sway=_sway(pairs),
    )
