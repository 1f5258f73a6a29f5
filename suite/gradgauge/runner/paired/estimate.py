"""The ratio of two versions' speeds, from several pairs of processes.

A pair's own interval is too narrow to trust: where a process's memory happens to lie is worth a percent or
more for all its life. So each pair counts as one observation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

# Student's t for a 95% interval, by the number of pairs.
_T_95 = {4: 3.182, 5: 2.776, 6: 2.571, 7: 2.447, 8: 2.365, 9: 2.306, 10: 2.262, 11: 2.228, 12: 2.201}
FEWEST_PAIRS, MOST_PAIRS = min(_T_95), max(_T_95)


@dataclass(frozen=True)
class Estimate:
    """New seconds over old, with a 95% interval."""

    ratio: float
    interval: tuple[float, float]

    @classmethod
    def of(cls, ratios: Sequence[float]) -> "Estimate":
        logs = [math.log(ratio) for ratio in ratios]
        middle, reach = fmean(logs), _T_95[len(logs)] * stdev(logs) / math.sqrt(len(logs))
        return cls(math.exp(middle), (math.exp(middle - reach), math.exp(middle + reach)))

    def is_slower(self, threshold: float) -> bool:
        return self.ratio > 1 + threshold and self.interval[0] > 1

    def is_faster(self, threshold: float) -> bool:
        return 1 / self.ratio > 1 + threshold and self.interval[1] < 1

    def is_settled(self, threshold: float) -> bool:
        """Whether the interval lies on one side of the threshold, so that more pairs would change nothing."""
        return not self.interval[0] <= 1 + threshold <= self.interval[1]
