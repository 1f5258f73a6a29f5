"""What changed between two runs.

Speed is compared as the ratio to eager, which each run took from alternating calls. Bare seconds from
two runs differ with the machine's load by far more than the changes worth finding.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, median
from typing import Any

from gradgauge.results.rows import BASELINE, RELEASE, AnyRow, Cell, Results, Row, Timing, Verdict, packages_of

# Two processes disagree by a little more than their intervals admit, since memory is laid out anew.
SMALLEST_CHANGE = 0.015
_FALSE_ALARMS = 0.01  # for a whole comparison, however many timings it has
_Z_95 = NormalDist().inv_cdf(0.975)
_GROSS_FACTOR = 2.0
_PACE_SHARE, _MOST_LEEWAY = 0.5, 0.25  # fitted to identical runs on a shared host


def _gravity(verdict: Verdict) -> int:
    return 3 if verdict.is_silent_fault else 2 if verdict.is_loud_fault else int(verdict is not Verdict.OK)


@dataclass(frozen=True)
class VerdictChange:
    old: Cell
    new: Cell

    @property
    def is_regression(self) -> bool:
        return _gravity(self.new.verdict) > _gravity(self.old.verdict)


@dataclass(frozen=True)
class SpeedChange:
    """`factor` is the new step's time over the old one's. Within `noise` of 1 it would mean nothing."""

    old: Timing
    new: Timing
    factor: float
    noise: float

    @property
    def exceeds_noise(self) -> bool:
        return max(self.factor, 1 / self.factor) > 1 + self.noise

    @property
    def is_regression(self) -> bool:
        return self.factor > 1


@dataclass(frozen=True)
class Comparison:
    """Two runs, row by row.

    Attributes:
        speeds: Changes in the ratio to eager that exceed the noise.
        noise: For each ratio, the smallest change that would have been reported.
        seconds: Changes in bare seconds beyond the caller's limit.
        drifts: Without such a limit, steps that took twice or half as long. They fail nothing.
        differences: A sentence for each way in which the machines or settings differ.
        cells, timings: How many rows the runs share.
    """

    verdicts: Sequence[VerdictChange]
    speeds: Sequence[SpeedChange]
    noise: Sequence[float]
    seconds: Sequence[SpeedChange]
    drifts: Sequence[SpeedChange]
    differences: Sequence[str]
    only_old: Sequence[Row]
    only_new: Sequence[Row]
    cells: int
    timings: int

    @property
    def regressions(self) -> int:
        changes: list[VerdictChange | SpeedChange] = [*self.verdicts, *self.speeds, *self.seconds]
        return sum(change.is_regression for change in changes)


def compare(
    old: Results, new: Results, smallest: float = SMALLEST_CHANGE, seconds_limit: float | None = None
) -> Comparison:
    """If either run spans several releases of torch, each row meets the one of its own release."""
    by_release = any(len({row.release for row in each.rows} - {None}) > 1 for each in (old, new))

    def keyed(results: Results, rows: Iterable[AnyRow]) -> dict[tuple[str, ...], AnyRow]:
        def release(row: Row) -> str:
            return str(results.environment_of(row).get("torch")).partition("+")[0] if by_release else ""

        return {(*row.key_in_any_release, release(row)): row for row in rows}

    def paired(before: Iterable[AnyRow], after: Iterable[AnyRow]) -> list[tuple[AnyRow, AnyRow]]:
        held = keyed(old, before)
        return [(held[key], row) for key, row in keyed(new, after).items() if key in held]

    cells, timings = paired(old.cells, new.cells), paired(old.timings, new.timings)
    old_rows, new_rows = (keyed(each, (*each.cells, *each.timings)) for each in (old, new))
    usable = [pair for pair in timings if all(map(_is_usable, pair))]
    ratios = list(_ratios(usable, smallest))
    speeds = [change for change in ratios if change.exceeds_noise]
    limit = _GROSS_FACTOR - 1 if seconds_limit is None else seconds_limit
    told = {change.new.key for change in speeds}
    steps = [SpeedChange(before, after, after.seconds / before.seconds, limit) for before, after in usable]
    bare = [change for change in steps if change.exceeds_noise and change.new.key not in told]
    return Comparison(
        verdicts=[VerdictChange(*pair) for pair in cells if pair[0].verdict is not pair[1].verdict],
        speeds=speeds,
        noise=[change.noise for change in ratios],
        seconds=[] if seconds_limit is None else bare,
        drifts=bare if seconds_limit is None else [],
        differences=[*_differences(_conditions(old), _conditions(new)), *_other_packages(old, new)],
        only_old=[row for key, row in old_rows.items() if key not in new_rows],
        only_new=[row for key, row in new_rows.items() if key not in old_rows],
        cells=len(cells),
        timings=len(usable),
    )


def _is_usable(timing: Timing) -> bool:
    return all(0 < value < math.inf for value in (timing.seconds, timing.speedup, *timing.speedup_interval))


def _ratios(pairs: Sequence[tuple[Timing, Timing]], smallest: float) -> Iterator[SpeedChange]:
    def error(timing: Timing) -> float:
        low, high = timing.speedup_interval
        return math.log(high / low) / (2 * _Z_95)

    compiled = [pair for pair in pairs if pair[0].backend != BASELINE]
    if not compiled:
        return
    z, z_alone = (NormalDist().inv_cdf(1 - _FALSE_ALARMS / (2 * count)) for count in (len(compiled), 1))
    # The more timings an unsteady machine takes, the likelier that one meets a rare disturbance.
    rare = (z - z_alone) * median(_pace_change(*pair) for pair in pairs)
    for before, after in compiled:
        noise = z * math.hypot(error(before), error(after)) + _leeway(before, after, rare)
        yield SpeedChange(before, after, before.speedup / after.speedup, max(smallest, math.expm1(noise)))


def _pace_change(before: Timing, after: Timing) -> float:
    """Of eager's own step, as a logarithm; zero where a file does not say."""
    old, new = before.eager_seconds or 0.0, after.eager_seconds or 0.0
    return abs(math.log(new / old)) if 0 < old < math.inf and 0 < new < math.inf else 0.0


def _leeway(before: Timing, after: Timing, rare: float) -> float:
    """What an unsteady machine explains, as a logarithm.

    Load and page faults slow unlike code unequally. The further a backend's speed is from eager's, the less
    work the two share, and the more of a change in eager's own pace reaches their ratio.
    """
    sway = max(0.0, before.sway or 0.0, after.sway or 0.0)
    unlike = min(1.0, abs(math.log(before.speedup)), abs(math.log(after.speedup)))
    return min(_MOST_LEEWAY, sway + _PACE_SHARE * (unlike * _pace_change(before, after) + rare))


def _conditions(results: Results) -> dict[str, set[str]]:
    """Every value that each fact of the machine, and each setting, takes in a run."""
    sources: list[Mapping[str, Any]] = []
    for row in (*results.cells, *results.timings):
        sources += [results.environment_of(row), {k: v for k, v in row.params.items() if k != RELEASE}]
    sources += [{"threads": timing.threads} for timing in results.timings if timing.threads]
    found: dict[str, set[str]] = {}
    for source in sources or [results.environment]:
        for key, value in source.items():
            if key not in ("variant", "commit", "packages", "local_packages"):  # the first two should differ
                text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
                found.setdefault(key, set()).add(text)
    return found


def _other_packages(old: Results, new: Results) -> Iterator[str]:
    """Among those that both runs record, apart from torch."""

    def versions(results: Results) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for row in results.rows:
            for name, version in packages_of(results.environment_of(row)).items():
                found.setdefault(name, set()).add(version)
        return found

    before, after = versions(old), versions(new)
    shared = sorted(before.keys() & after.keys() - {"torch"})
    return _differences({name: before[name] for name in shared}, {name: after[name] for name in shared})


def _differences(old: Mapping[str, set[str]], new: Mapping[str, set[str]]) -> Iterator[str]:
    def spelled(values: Iterable[str]) -> str:
        return ", ".join(sorted(values)) or "not set"

    for key in dict.fromkeys([*old, *new]):
        if old.get(key) != new.get(key):
            yield f"{key} differs: {spelled(old.get(key, ()))} before, {spelled(new.get(key, ()))} now."
