"""The dashboard's figures. Each is drawn only where the results hold its data."""

from collections.abc import Iterator, Sequence

from matplotlib.figure import Figure

from gradgauge.report.figures import comparison, errors, latency, partitions, scaling, timings
from gradgauge.report.figures.canvas import Picture, Topic, drawing
from gradgauge.report.runs import Run
from gradgauge.report.summary import Summary

_CHARTS = {
    timings.SPEEDUP: timings.speedups,
    errors.ERRORS: errors.errors,
    latency.LATENCY: latency.latencies,
    timings.PAYBACK: timings.paybacks,
    timings.MEMORY: timings.memory,
    scaling.SCALING: scaling.scaling,
    partitions.PARTITION: partitions.partitions,
}
TOPICS = (*_CHARTS, comparison.COMPARISON)


def figures(summary: Summary, runs: Sequence[Run]) -> Iterator[tuple[Topic, int, Figure]]:
    """Each figure with its topic and its number there. Use them before asking for the next."""
    with drawing():
        charts = {topic: chart(summary) for topic, chart in _CHARTS.items()}
        charts[comparison.COMPARISON] = comparison.comparison(summary, runs)
        for topic, sheets in charts.items():
            for number, figure in enumerate(sheets, start=1):
                yield topic, number, figure


def draw(summary: Summary, runs: Sequence[Run]) -> list[Picture]:
    return [Picture.of(*each) for each in figures(summary, runs)]
