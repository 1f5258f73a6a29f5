"""Functions in the form that asv discovers: one for each figure of each case and backend.

One parameterised benchmark would have one version, so any changed config would end every series.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from gradgauge.history.faults import LEGEND
from gradgauge.history.tracked import Tracked
from gradgauge.results import Timing
from gradgauge.results.rows import BASELINE

Benchmark = Callable[..., float | None]
FAULT = "track_fault"
_ENGINES = ("onnxruntime", "tensorrt")
_TIMING_FIGURES: dict[str, tuple[str, Callable[[Timing], float | None]]] = {
    "seconds": ("seconds", lambda timing: timing.seconds),
    "peak_bytes": ("bytes", lambda timing: timing.peak_bytes),
    "ratio_to_eager": ("times eager's time", lambda timing: 1 / timing.speedup),
    "compile_seconds": ("seconds", lambda timing: timing.compile_seconds),
}
_NOT_FOR_EAGER = ("ratio_to_eager", "compile_seconds")


def _share_a_folder() -> None:
    """asv runs all benchmarks with this `setup_cache` in one folder, new for each commit and environment."""


def _benchmark(
    tracked: Tracked, group: str, figure: str, unit: str, measure: Benchmark, **axes: Sequence[str]
) -> Benchmark:
    def track(*params: str) -> float | None:
        return measure(*params)

    case = tracked.row.case_label
    # asv splits a name at hyphens and dots, and makes a file name of it.
    name = ".".join(re.sub(r"\W", "_", part) for part in (case, group, f"track_{figure}"))
    attributes: dict[str, Any] = {
        "benchmark_name": name,
        "pretty_name": f"{group}: {figure.replace('_', ' ')}",
        "pretty_source": f"# {case}, {group}: {figure} ({LEGEND if figure == 'fault' else unit})",
        "version": tracked.version,
        "unit": unit,
        "params": [list(values) for values in axes.values()],
        "param_names": list(axes),
        "setup_cache": _share_a_folder,
        # Our own limit must run out first, so that a hang is a verdict and not a failed benchmark.
        "timeout": tracked.timeout * (2 * len(tracked.pairing.probes) + 3) + 600,
    }
    vars(track).update(attributes)
    return track


def _timing_figure(tracked: Tracked, read: Callable[[Timing], float | None]) -> float | None:
    if timing := tracked.timing():
        return read(timing)
    return math.nan if tracked.lacks_timing_for_cause() else None


def benchmarks_of(tracked: Tracked) -> Iterator[Benchmark]:
    backend, probes = tracked.pairing.backend.name, tracked.pairing.probes
    fault = _benchmark(tracked, backend, "fault", "fault number", tracked.fault, probe=probes)
    # asv saves this with its results, so that they can be read back as cells.
    vars(fault)["row"] = {key: getattr(tracked.row, key) for key in ("scenario", "backend", "params")}
    vars(fault)["notes"] = list(tracked.pairing.case.notes)
    yield fault
    if backend != BASELINE:
        unit = "times what rounding allows"
        yield _benchmark(tracked, backend, "gradient_error", unit, tracked.gradient_error, probe=probes)
    for figure, (unit, read) in _TIMING_FIGURES.items():
        if tracked.pairing.timed and not (backend == BASELINE and figure in _NOT_FOR_EAGER):
            yield _benchmark(tracked, backend, figure, unit, partial(_timing_figure, tracked, read))


def partition_benchmark(tracked: Tracked) -> Benchmark:
    """Partition coverage, turned round so that lower is better."""
    return _benchmark(
        tracked, "partition", "left_in_torch", "% of ops", tracked.left_in_torch, engine=_ENGINES
    )
