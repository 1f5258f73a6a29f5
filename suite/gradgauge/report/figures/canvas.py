"""What all figures share: their look, labels that fit, and the files they become."""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from matplotlib import style
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from gradgauge.report.labels import one_line

Thing = TypeVar("Thing")

WIDTH = 10.5
FONT_SIZE = 9
_NEAREST_OUTLIER = 10.0  # a factor; values that are all much alike would otherwise make outliers of the rest
INK, QUIET, RULE, BLUE, RED = "#1c2430", "#5a6572", "#dde2e8", "#0b5fa5", "#b3261e"
# Series differ in marker as well as in colour.
_COLOURS = (INK, BLUE, "#d55e00", "#008a63", "#b04e8c", "#b07c00", "#3f9bd0")
_MARKERS = "osD^vP<>phX*"
_STYLE = {
    "text.parse_math": False,  # a dollar sign in a user's name is a dollar sign
    "svg.fonttype": "none",
    "svg.hashsalt": "gradgauge",
    "font.size": FONT_SIZE,
    "text.color": INK,
    "axes.edgecolor": QUIET,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": RULE,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Topic:
    name: str
    title: str
    caption: str


@dataclass(frozen=True)
class Picture:
    topic: Topic
    name: str
    svg: bytes
    png: bytes

    @classmethod
    def of(cls, topic: Topic, number: int, figure: Figure) -> "Picture":
        svg, png = io.BytesIO(), io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        figure.savefig(png, format="png", dpi=120, pil_kwargs={"compress_level": 3})
        return cls(
            topic, topic.name if number == 1 else f"{topic.name}-{number}", svg.getvalue(), png.getvalue()
        )


@contextmanager
def drawing() -> Iterator[None]:
    """Our style, whatever the user's matplotlibrc says."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def series(index: int) -> tuple[str, str]:
    """A colour and a marker."""
    return _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)]


@lru_cache(4096)
def inches(text: str, bold: bool = False) -> float:
    font = FontProperties(size=FONT_SIZE, weight="bold" if bold else "normal")
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] / 72


def fitted(text: str, room: float, bold: bool = False) -> str:
    """One line of at most so many inches. The middle goes, since names differ at their ends."""
    shown = whole = one_line(text)
    kept = len(whole)
    while kept > 2 and (width := inches(shown, bold)) > 0.96 * room:  # hinting widens text a little
        kept = max(2, min(kept - 1, int(kept * room / width)))
        shown = f"{whole[: kept // 2]}…{whole[kept // 2 - kept :]}"
    return shown


def sheet(title: str, height: float) -> Figure:
    figure = Figure((WIDTH, height))
    figure.text(0.1 / WIDTH, 1 - 0.1 / height, title, size=12, weight="bold", va="top")
    return figure


def pages(things: Sequence[Thing], most: int) -> list[Sequence[Thing]]:
    """Parts of about equal length."""
    size = math.ceil(len(things) / math.ceil(len(things) / most)) if things else 1
    return [things[start : start + size] for start in range(0, len(things), size)]


def is_drawable(*values: float | None) -> bool:
    """Whether a logarithmic axis has a place for each."""
    return all(value is not None and 1e-100 < value < 1e100 for value in values)


def without_outliers(values: Sequence[float], reference: float | None = None) -> list[float]:
    """Those within reach of the middle half and the reference: Tukey's fences, on a logarithmic axis."""
    anchors = [reference] if reference else []
    ordered = sorted([*values, *anchors])
    outer = max(1, len(ordered) // 4) if len(ordered) > 2 else 0
    middle = [ordered[outer], ordered[-1 - outer], *anchors]
    low, high = min(middle), max(middle)
    reach = max(_NEAREST_OUTLIER, (high / low) ** 1.5)
    return [value for value in ordered if low / reach <= value <= high * reach]


def log_limits(values: Sequence[float]) -> tuple[float, float]:
    margin = max(1.15, (max(values) / min(values)) ** 0.06)
    return min(values) / margin, max(values) * margin


def log_ticks(axis: Axis, limits: tuple[float, float], words: Callable[[float], str], most: int = 7) -> None:
    """Round numbers as plain text; matplotlib's own labels need mathtext, which is off."""
    low, high = limits
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1, 1.2, 1.5, 2, 3, 4, 5, 6, 8), (1, 2, 5), (1, 3), (1,)):
        ticks = [tick for power in powers for step in steps if low <= (tick := step * 10.0**power) <= high]
        if len(ticks) <= most:
            break
    else:
        stride = math.ceil(len(ticks) / most)
        ticks = [tick for tick in ticks if round(math.log10(tick)) % stride == 0]
    axis.set_major_locator(FixedLocator(ticks))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: words(value)))
