"""Small line charts in a grid, each with its own legend."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gradgauge.report.figures import canvas
from gradgauge.report.figures.canvas import WIDTH, fitted
from gradgauge.report.terminal import duration

_MOST_CURVES = 7
_ROWS_ON_A_PAGE = 4
_HEIGHT, _TITLE, _LEFT, _LEGEND = 1.55, 0.35, 0.8, 2.3


@dataclass(frozen=True)
class Curve:
    """Seconds at each position. A backend that is not right is drawn dotted and hollow, and says so."""

    name: str
    seconds: dict[int, float]
    is_right: bool = True


@dataclass(frozen=True)
class Panel:
    """`mark_axis` labels the horizontal axis."""

    title: str
    curves: Sequence[Curve]
    mark_axis: Callable[[Axes], None]


def panel_charts(title: str, panels: Sequence[Panel], columns: int, below: float) -> Iterator[Figure]:
    """`below` is the room under each panel, in inches."""
    names = list(dict.fromkeys(curve.name for panel in panels for curve in panel.curves))
    split = [
        Panel(panel.title, curves, panel.mark_axis)
        for panel in panels
        for curves in canvas.pages([curve for curve in panel.curves if curve.seconds], _MOST_CURVES)
    ]
    most = columns * _ROWS_ON_A_PAGE
    parts = [split[start : start + most] for start in range(0, len(split), most)]
    pitch, width = _TITLE + _HEIGHT + below, WIDTH / columns
    for number, part in enumerate(parts, start=1):
        height = 0.4 + pitch * math.ceil(len(part) / columns)
        figure = canvas.sheet(f"{title} ({number} of {len(parts)})" if parts[1:] else title, height)
        for index, panel in enumerate(part):
            left, top = width * (index % columns), height - 0.4 - pitch * (index // columns)
            heading = fitted(panel.title, width - 0.2, bold=True)
            figure.text((left + 0.1) / WIDTH, (top - 0.2) / height, heading, weight="bold")
            box = (left + _LEFT, top - _TITLE - _HEIGHT, width - _LEFT - _LEGEND, _HEIGHT)
            _draw(
                figure.add_axes((box[0] / WIDTH, box[1] / height, box[2] / WIDTH, box[3] / height)),
                panel,
                names,
            )
        yield figure


def _draw(axes: Axes, panel: Panel, names: list[str]) -> None:
    limits = canvas.log_limits([seconds for curve in panel.curves for seconds in curve.seconds.values()])
    axes.set(yscale="log", ylim=limits)
    canvas.log_ticks(axes.yaxis, limits, duration, most=5)
    axes.grid(axis="y")
    handles, legend = [], []
    for curve in panel.curves:
        colour, marker = canvas.series(names.index(curve.name))
        handles += axes.plot(
            *zip(*sorted(curve.seconds.items()), strict=True),
            color=colour,
            marker=marker,
            markersize=4,
            linewidth=1,
            linestyle="-" if curve.is_right else ":",
            markerfacecolor=colour if curve.is_right else "white",
        )
        suffix = "" if curve.is_right else ", no win"
        legend.append(fitted(curve.name, _LEGEND - 0.45 - canvas.inches(suffix)) + suffix)
    axes.legend(
        handles, legend, loc="upper left", bbox_to_anchor=(1, 1.08), handlelength=1.4, handletextpad=0.4
    )
    panel.mark_axis(axes)
