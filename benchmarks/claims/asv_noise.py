"""How far asv's figures move with no change in speed, for `regressions_thresholds` in asv.conf.json.

gradgauge run threads=1 output=outputs/again && python benchmarks/claims/asv_noise.py outputs/again

It compares successive commits of the history, which repeats only a few cells. It also compares the given
run with the whole matrix, but not in compile time, since their caches differ.
"""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from gradgauge import load_results
from gradgauge.results.rows import BASELINE

RESULTS = Path(__file__).parents[2] / "results"
FIGURES = ("seconds", "ratio_to_eager", "compile_seconds", "peak_bytes")
Figures = dict[str, float]


def figures_of(saved: dict[str, Any]) -> Figures:
    values = {name: columns[0][0] for name, columns in saved["results"].items() if columns[0]}
    return {name: value for name, value in values.items() if value and not math.isnan(value)}


def timed_in(results: Path) -> Figures:
    found = {}
    for timing in load_results(results).timings:
        name = f"{timing.case_label}.{timing.backend}"
        found[f"{name}.track_seconds"] = timing.seconds
        if timing.backend != BASELINE:
            found[f"{name}.track_ratio_to_eager"] = 1 / timing.speedup
        found[f"{name}.track_peak_bytes"] = timing.peak_bytes
    return found


def repeats(run: Path) -> Iterator[tuple[Figures, Figures]]:
    histories = defaultdict(list)
    files = [json.loads(path.read_bytes()) for path in RESULTS.glob("asv/*/*-*.json")]
    for saved in sorted(files, key=lambda saved: saved["date"]):
        histories[saved["env_name"]].append(figures_of(saved))
    for history in histories.values():
        yield from pairwise(history)
    yield timed_in(run), timed_in(RESULTS / "full.json")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    changes = defaultdict(list)
    for one, other in repeats(Path(sys.argv[1])):
        for name in one.keys() & other.keys():
            ratio = one[name] / other[name]
            changes[name.rpartition(".track_")[2]].append(max(ratio, 1 / ratio) - 1)
    for figure in FIGURES:
        some = changes[figure]
        usual = quantiles(some, n=20)[-1]
        print(
            f"{figure}: {median(some):.1%} in the median, and under {usual:.1%} in 95% of {len(some)} pairs"
        )
