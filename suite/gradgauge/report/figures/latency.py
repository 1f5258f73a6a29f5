"""Latency call by call, through the warm-up and each switch."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gradgauge.report.figures.canvas import Topic, fitted, is_drawable
from gradgauge.report.figures.panels import Curve, Panel, panel_charts
from gradgauge.report.labels import grouped
from gradgauge.report.summary import Summary
from gradgauge.results import Cell

LATENCY = Topic(
    "latency",
    "Latency, call by call",
    "Single calls of the switch probe, or else of the first-order one, with the cost of watching them. "
    "A peak is a compilation; each warm-up starts afresh. A scenario is shown at its first set of params.",
)

_MOST_LABELS = 36


def _mark_calls(calls: Sequence[str], axes: Axes) -> None:
    """Shade every other stretch of like calls, and name each."""
    start, ticks = 0, dict[float, str]()
    for number, (label, alike) in enumerate(groupby(calls)):
        stop = start + len(list(alike))
        if number % 2:
            axes.axvspan(start - 0.5, stop - 0.5, color="#f4f6f9", zorder=0)
        middle = (start + stop - 1) / 2
        if not ticks or middle - max(ticks) >= len(calls) / _MOST_LABELS:
            ticks[middle] = fitted(label, 1.75)
        start = stop
    axes.set_xlim(-0.5, len(calls) - 0.5)
    axes.set_xticks(
        list(ticks), list(ticks.values()), rotation=52, ha="right", rotation_mode="anchor", size=8
    )


def _curve(cell: Cell, calls: Sequence[str], summary: Summary) -> Curve:
    """A call that raised has no time, so each one is matched to its place in the longest sequence."""
    places = iter(enumerate(calls))
    seconds = {}
    for label, took in cell.call_seconds:
        place = next((place for place, known in places if known == label), None)
        if place is not None and is_drawable(took):
            seconds[place] = took
    return Curve(summary.labels.backend(cell), seconds, summary.results.objection(cell) is None)


def latencies(summary: Summary) -> Iterator[Figure]:
    timed = [cell for cell in summary.results.cells if cell.call_seconds]
    chosen = [cell for cell in timed if cell.probe == "switch"]
    chosen = chosen or [cell for cell in timed if cell.probe == "first_order"]
    panels = []
    for alike in grouped(chosen, lambda cell: cell.case_label).values():
        case, cells = next(iter(grouped(alike, summary.labels.case).items()))
        calls = [label for label, _ in max((cell.call_seconds for cell in cells), key=len)]
        panels.append(
            Panel(case, [_curve(cell, calls, summary) for cell in cells], partial(_mark_calls, calls))
        )
    return panel_charts(LATENCY.title, panels, columns=1, below=1.4)
