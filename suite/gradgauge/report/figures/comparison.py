"""The same timings in several results files, or under several releases of torch."""

from collections.abc import Iterator, Sequence

from matplotlib.figure import Figure

from gradgauge.report.changes import Changes
from gradgauge.report.figures.canvas import Topic, series
from gradgauge.report.figures.rows import Entry, Mark, Scale, row_charts
from gradgauge.report.runs import Run
from gradgauge.report.summary import Summary
from gradgauge.results import Timing
from gradgauge.results.rows import RELEASE

COMPARISON = Topic(
    "comparison",
    "Across versions",
    "Each release's or file's speed-up over its own eager. A hollow mark is no win.",
)


def comparison(summary: Summary, runs: Sequence[Run]) -> Iterator[Figure]:
    changes = Changes.of(runs)
    by_release = changes.by_torch and any(timing.release for timing in summary.results.timings)
    columns = changes.columns if by_release else runs

    def key(timing: Timing) -> tuple[str, ...]:
        return timing.key_in_any_release if by_release else timing.key

    standings = [{key(each.timing): each for each in run.results.standings()} for run in columns]
    entries = []
    for shared, timing in {key(timing): timing for timing in summary.results.timings}.items():
        found = {index: held[shared] for index, held in enumerate(standings) if shared in held}
        if len(found) > 1:
            points = []
            for index, standing in found.items():
                colour, marker = series(index)
                label = columns[index].name if by_release else columns[index].label
                words = f"{index + 1:>{len(str(len(columns)))}}. {label}"
                mark = Mark(words, marker, colour, hollow=bool(standing.objection))
                points.append((mark, standing.timing.speedup))
            note = " → ".join("no win" if s.objection else f"{s.timing.speedup:.3g}x" for s in found.values())
            case = summary.labels.case(timing, without=RELEASE if by_release else None)
            entries.append(Entry(case, summary.labels.backend(timing), note, points))
    return row_charts(COMPARISON.title, Scale("times eager's speed", lambda x: f"{x:g}x", 1.0), entries)
