"""Speed, the calls until compiling pays, and memory."""

from collections.abc import Iterator

from matplotlib.figure import Figure

from gradgauge.report.figures.canvas import BLUE, INK, RED, Topic
from gradgauge.report.figures.rows import Entry, Mark, Scale, row_charts
from gradgauge.report.labels import speedup, times
from gradgauge.report.summary import Summary
from gradgauge.report.terminal import duration
from gradgauge.results import Standing
from gradgauge.results.rows import BASELINE

SPEEDUP = Topic(
    "speedup",
    "Speed-up over eager",
    "Each line is a 95% interval. The times are the backend's step and eager's, in the same rounds. "
    "Eager is timed against a second copy of itself, which shows the noise.",
)
PAYBACK = Topic(
    "payback",
    "Calls until compiling pays",
    "The time to compile, divided by the time that each call saves. Only a backend that is right can pay.",
)
MEMORY = Topic(
    "memory",
    "Peak memory",
    "The most that torch holds at once in one step, beside eager's. "
    "What ONNX Runtime or TensorRT allocates for itself is not seen.",
)

_BEST = Mark("best of those tried", "D", BLUE)
_RIGHT = Mark("right", "o", BLUE, hollow=True)
_NO_WIN = Mark("no win: not shown to be right", "x", RED)
_EAGER = Mark("eager", "|", INK)


def speedups(summary: Summary) -> Iterator[Figure]:
    def entry(case: str, name: str, standing: Standing, is_best: bool) -> Entry:
        timing = standing.timing
        if standing.objection:
            note = f"{times(timing)}, no win: {standing.objection}"
            return Entry(case, name, note, [(_NO_WIN, timing.speedup)], muted=True)
        note = (
            f"{speedup(timing)}, {duration(timing.seconds)} for {duration(timing.seconds * timing.speedup)}"
        )
        return Entry(
            case, name, note, [(_BEST if is_best else _RIGHT, timing.speedup)], timing.speedup_interval
        )

    entries = [
        entry(block.case, line.credited, line.standing, line.backend == block.winner)
        for block in summary.blocks
        for line in block.lines
        if line.standing
    ]
    return row_charts(SPEEDUP.title, Scale("times eager's speed", lambda x: f"{x:g}x", 1.0), entries)


def _compiled(summary: Summary) -> Iterator[tuple[str, str, Standing]]:
    for block in summary.blocks:
        for line in block.lines:
            if line.standing and line.standing.timing.backend != BASELINE:
                yield block.case, line.credited, line.standing


def paybacks(summary: Summary) -> Iterator[Figure]:
    def entry(case: str, name: str, standing: Standing) -> Entry:
        timing = standing.timing
        if standing.objection:
            return Entry(case, name, f"no win: {standing.objection}", muted=True)
        if not timing.calls_to_repay:
            is_faster = timing.speedup_interval[0] > 1
            return Entry(
                case, name, "not measured" if is_faster else "never: no faster than eager", muted=True
            )
        note = f"{timing.calls_to_repay:,} calls; compiling takes {duration(timing.compile_seconds)}"
        return Entry(case, name, note, [(Mark("right and faster", "o", BLUE), timing.calls_to_repay)])

    scale = Scale("calls", lambda x: f"{x:,.0f}" if 10 <= x < 1e6 else f"{x:g}")
    return row_charts(PAYBACK.title, scale, [entry(*each) for each in _compiled(summary)])


def memory(summary: Summary) -> Iterator[Figure]:
    entries = []
    for case, name, standing in _compiled(summary):
        own, eager = standing.timing.peak_bytes, standing.timing.eager_peak_bytes
        if own and eager:
            own_mib, eager_mib = own / 2**20, eager / 2**20
            note = (
                f"{own_mib:.3g} MiB, {own / eager:.0%} of eager's{'; no win' if standing.objection else ''}"
            )
            points = [(_EAGER, eager_mib), (_NO_WIN if standing.objection else _RIGHT, own_mib)]
            entries.append(Entry(case, name, note, points, (own_mib, eager_mib), bool(standing.objection)))
    return row_charts(MEMORY.title, Scale("MiB", lambda x: f"{x:g}"), entries)
