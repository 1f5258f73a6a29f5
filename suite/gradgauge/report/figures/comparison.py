"""The same timings in several results files."""

from collections.abc import Iterator, Sequence

from matplotlib.figure import Figure

from gradgauge.report.figures.canvas import Topic, series
from gradgauge.report.figures.rows import Entry, Mark, Scale, row_charts
from gradgauge.report.runs import Run
from gradgauge.report.summary import Summary

COMPARISON = Topic(
    "comparison",
    "Across results files",
    "Each file's speed-up over its own eager, in the order given. A hollow mark is no win.",
)


def comparison(summary: Summary, runs: Sequence[Run]) -> Iterator[Figure]:
    standings = [{each.timing.pair: each for each in run.results.standings()} for run in runs]
    entries = []
    for timing in summary.results.timings:
        found = {index: held[timing.pair] for index, held in enumerate(standings) if timing.pair in held}
        if len(found) > 1:
            points = []
            for index, standing in found.items():
                colour, marker = series(index)
                words = f"{index + 1:>{len(str(len(runs)))}}. {runs[index].label}"
                mark = Mark(words, marker, colour, hollow=bool(standing.objection))
                points.append((mark, standing.timing.speedup))
            note = " → ".join("no win" if s.objection else f"{s.timing.speedup:.3g}x" for s in found.values())
            entries.append(Entry(summary.labels.case(timing), summary.labels.backend(timing), note, points))
    return row_charts(COMPARISON.title, Scale("times eager's speed", lambda x: f"{x:g}x", 1.0), entries)
