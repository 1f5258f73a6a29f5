"""A chart with one row for each backend, under a heading for each case.

Every row has its own height and every column its own width, so labels cannot collide at any size.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from gradgauge.report.figures import canvas
from gradgauge.report.figures.canvas import INK, QUIET, RULE, WIDTH, fitted
from gradgauge.report.labels import grouped

_ROWS_ON_A_PAGE = 56
_ROW = 0.2
_MARGIN, _INDENT, _PLOT_LEFT, _PLOT_WIDTH = 0.1, 0.25, 2.5, 4.3
_NOTES_LEFT = _PLOT_LEFT + _PLOT_WIDTH + 0.15
_LEGEND_ROW = 0.21
_SHORT_LEGEND = 8.0


@dataclass(frozen=True)
class Mark:
    """A kind of point, and its words in the legend."""

    meaning: str
    marker: str
    colour: str
    hollow: bool = False


@dataclass(frozen=True)
class Entry:
    """One row.

    Attributes:
        note: What the row shows, in words.
        span: A line between two values.
    """

    case: str
    name: str
    note: str
    points: Sequence[tuple[Mark, float]] = ()
    span: tuple[float, float] | None = None
    muted: bool = False


@dataclass(frozen=True)
class Scale:
    """The logarithmic axis. A rule is drawn at `reference`."""

    label: str
    words: Callable[[float], str]
    reference: float | None = None


def row_charts(title: str, scale: Scale, entries: Sequence[Entry]) -> Iterator[Figure]:
    """As many figures as the rows need, all on one scale."""
    values = [x for entry in entries for x in (*(x for _, x in entry.points), *(entry.span or ()))]
    if values := [x for x in values if canvas.is_drawable(x)]:
        limits = canvas.log_limits(canvas.without_outliers(values, scale.reference))
        parts = _paged(grouped((_within(limits, each) for each in entries), lambda entry: entry.case))
        for number, part in enumerate(parts, start=1):
            yield _chart(f"{title} ({number} of {len(parts)})" if parts[1:] else title, scale, limits, part)


def _within(limits: tuple[float, float], entry: Entry) -> Entry:
    """A point beyond the axis becomes an arrowhead at its end."""

    def placed(mark: Mark, x: float) -> tuple[Mark, float]:
        if limits[0] <= x <= limits[1] or not canvas.is_drawable(x):
            return mark, x
        is_below = x < limits[0]
        beyond = replace(mark, meaning="off the scale", marker="<" if is_below else ">")
        return beyond, limits[0] if is_below else limits[1]

    return replace(entry, points=[placed(*point) for point in entry.points])


def _paged(cases: Mapping[str, list[Entry]]) -> list[list[str | Entry]]:
    parts: list[list[str | Entry]] = [[]]
    for case, entries in cases.items():
        for piece in canvas.pages(entries, _ROWS_ON_A_PAGE - 1):
            if len(parts[-1]) + len(piece) >= _ROWS_ON_A_PAGE:
                parts.append([])
            parts[-1] += [case, *piece]
    return parts


def _chart(title: str, scale: Scale, limits: tuple[float, float], rows: list[str | Entry]) -> Figure:
    entries = {y: row for y, row in enumerate(rows) if isinstance(row, Entry)}
    points = grouped(((m, x, y) for y, row in entries.items() for m, x in row.points), lambda point: point[0])
    marks = sorted(points, key=lambda mark: (mark.meaning, not mark.hollow))
    meanings = [fitted(words, WIDTH - 1) for words in dict.fromkeys(mark.meaning for mark in marks)]
    columns = len(meanings) if sum(canvas.inches(words) + 0.4 for words in meanings) < _SHORT_LEGEND else 1
    top, bottom = 0.75 + _LEGEND_ROW * (len(meanings) if columns == 1 else 1), 0.55
    height = top + _ROW * len(rows) + bottom
    figure = canvas.sheet(title, height)
    axes = figure.add_axes(
        (_PLOT_LEFT / WIDTH, bottom / height, _PLOT_WIDTH / WIDTH, _ROW * len(rows) / height)
    )
    axes.set(xscale="log", xlim=limits, ylim=(len(rows) - 0.5, -0.5), yticks=[], xlabel=scale.label)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    axes.tick_params(labeltop=True)
    canvas.log_ticks(axes.xaxis, limits, scale.words)
    if scale.reference:
        axes.axvline(scale.reference, color=QUIET, linewidth=1)

    for y, row in enumerate(rows):
        level = 1 - (top + _ROW * (y + 0.5)) / height
        if isinstance(row, str):
            # The band hides the grid, so that a long heading can run across the plot.
            axes.axhspan(
                y - 0.5, y + 0.5, -_PLOT_LEFT / _PLOT_WIDTH, 2, color="#f4f6f9", zorder=2.2, clip_on=False
            )
            figure.text(
                _MARGIN / WIDTH, level, fitted(row, WIDTH - 0.2, bold=True), weight="bold", va="center"
            )
            continue
        for left, right, words in ((_INDENT, _PLOT_LEFT - 0.05, row.name), (_NOTES_LEFT, WIDTH, row.note)):
            colour = QUIET if row.muted else INK
            figure.text(left / WIDTH, level, fitted(words, right - left - 0.05), va="center", color=colour)
    axes.hlines(list(entries), *limits, color=RULE, linewidth=0.5, zorder=1)
    if spans := [(y, *row.span) for y, row in entries.items() if row.span and canvas.is_drawable(*row.span)]:
        axes.hlines(*zip(*spans, strict=True), color=QUIET, linewidth=1.5, zorder=2.3)

    handles: dict[str, Line2D] = {}
    for mark in marks:
        shown = [(x, y) for _, x, y in points[mark] if canvas.is_drawable(x)]
        (handles[mark.meaning],) = axes.plot(
            [x for x, _ in shown],
            [y for _, y in shown],
            linestyle="none",
            marker=mark.marker,
            markersize=6,
            color=mark.colour,
            markerfacecolor="none" if mark.hollow else mark.colour,
            zorder=3,
            clip_on=False,
        )
    if handles:
        corner = (0, 1 - 0.3 / height)
        figure.legend(handles.values(), meanings, loc="upper left", bbox_to_anchor=corner, ncols=columns)
    return figure
