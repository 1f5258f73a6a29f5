"""Each tensor's error against what rounding allows."""

import math
from collections.abc import Iterator

from matplotlib.figure import Figure

from gradgauge.report.figures.canvas import BLUE, RED, Topic
from gradgauge.report.figures.rows import Entry, Mark, Scale, row_charts
from gradgauge.report.summary import BackendSummary, Summary
from gradgauge.results import TensorError
from gradgauge.results.rows import BASELINE

ERRORS = Topic(
    "errors",
    "Error against allowance",
    "One mark for each tensor, at its worst over all probes; the row names the worst of them. "
    "Left of the rule, rounding explains the difference. Exact and infinite errors sit at the ends. "
    "An allowance is measured only until its tensor passes, so a mark near the rule is no near miss.",
)

_LEAST, _MOST = 1e-4, 1e8
_WITHIN = Mark("within rounding", "o", BLUE, hollow=True)
_BEYOND = Mark("beyond rounding", "x", RED)


def _ratio(tensor: TensorError) -> float:
    ratio = tensor.error / tensor.allowance if tensor.allowance else math.inf if tensor.error else 0.0
    return math.inf if math.isnan(ratio) else ratio


def _entry(case: str, line: BackendSummary) -> Entry | None:
    tensors = sorted((tensor for cell in line.cells.values() for tensor in cell.tensors), key=_ratio)
    ratios = {tensor.name: _ratio(tensor) for tensor in tensors}
    loud = [cell for cell in line.cells.values() if cell.verdict.is_loud_fault]
    raised = f"! {loud[0].verdict} on {loud[0].probe}, so no gradient" if loud else None
    if not tensors:
        return Entry(case, line.credited, raised, muted=True) if raised else None
    worst = _ratio(tensors[-1])
    note = f"{worst:.2g}: {tensors[-1].name.removeprefix('the ')}" if worst else "exactly as eager"
    faults = [cell for cell in line.cells.values() if cell.verdict.is_silent_fault]
    if faults and worst <= 1:  # a missing flag has no size, and must not read as a pass
        note = f"✗ {faults[0].verdict} on {faults[0].probe}, not by value"
    elif raised and worst <= 1:  # the few tensors that did come out must not read as a pass either
        return Entry(case, line.credited, raised, muted=True)
    points = {(_BEYOND if r > 1 else _WITHIN, min(max(r, _LEAST), _MOST)): None for r in ratios.values()}
    return Entry(case, line.credited, note, list(points))


def errors(summary: Summary) -> Iterator[Figure]:
    entries = (
        _entry(block.case, line)
        for block in summary.blocks
        for line in block.lines
        if line.backend != BASELINE
    )
    scale = Scale("error / allowance", lambda x: f"{x:g}", 1.0)
    return row_charts(ERRORS.title, scale, [entry for entry in entries if entry])
