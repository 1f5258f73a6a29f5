from dataclasses import replace
from itertools import combinations
from xml.etree import ElementTree

import matplotlib
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from gradgauge.report import figures
from gradgauge.report.figures.scaling import scaling
from gradgauge.report.figures.timings import speedups
from gradgauge.report.runs import Run, merged
from gradgauge.report.summary import Summary
from gradgauge.results import TensorError


def _texts(path):
    return ["".join(node.itertext()) for node in ElementTree.parse(path).findall(".//{*}text")]


def _topics(results):
    return [picture.topic.name for picture in figures.draw(Summary.of(results), [Run("run", results)])]


def test_each_topic_is_written_as_svg_and_png(folder):
    for topic in figures.TOPICS:
        assert (folder / f"figures/{topic.name}.png").read_bytes().startswith(b"\x89PNG")
        assert _texts(folder / f"figures/{topic.name}.svg")


def test_a_figure_is_left_out_where_its_data_is(results):
    assert _topics(replace(results, timings=(), measurements=())) == ["errors", "latency"]


def test_a_wrong_backend_has_no_speed_up_and_never_pays(folder):
    for name in ("speedup", "payback"):
        texts = _texts(folder / f"figures/{name}.svg")
        assert texts[texts.index("jit_script") + 1].endswith("no win: wrong on switch")


def test_a_backend_that_raised_does_not_look_clean_among_the_errors(folder):
    assert "! error on switch, so no gradient" in _texts(folder / "figures/errors.svg")


def test_a_faster_backend_timed_under_load_still_scales_below_eager(results):
    timings = [replace(t, seconds=t.seconds * 3) if t.backend == "inductor" else t for t in results.timings]
    (figure,) = scaling(Summary.of(replace(results, timings=tuple(timings))))
    eager, inductor, _ = (line.get_ydata() for line in figure.axes[0].lines)
    assert [a / b for a, b in zip(eager, inductor, strict=True)] == pytest.approx([2, 2])


@pytest.mark.parametrize(("outlier", "arrow"), [(0.001, "<"), (5000.0, ">")])
@pytest.mark.parametrize("others", [2, 6])
def test_one_outlier_goes_to_the_end_of_the_axis(results, outlier, arrow, others):
    odd = replace(results.timings[-1], speedup=outlier, speedup_interval=(outlier, outlier))
    (figure,) = speedups(Summary.of(replace(results, timings=(*results.timings[:others], odd))))
    low, high = figure.axes[0].get_xlim()
    assert 0.5 < low < 1 and max(each.speedup for each in results.timings[:others]) < high < 20
    (point,) = [line for line in figure.axes[0].lines if line.get_marker() == arrow]
    assert point.get_xdata()[0] in (low, high)


def test_a_name_is_neither_mathematics_nor_markup(folder):
    assert any(
        "<img src=x onerror=alert(1)> $\\frac{" in text for text in _texts(folder / "figures/speedup.svg")
    )


def test_values_that_no_log_axis_can_hold_are_survived(results):
    tensors = TensorError("a", float("inf"), 1), TensorError("b", float("nan"), 0), TensorError("c", 0, 0)
    cell = replace(results.cells[1], tensors=tensors, call_seconds=(("call", 0.0),))
    timing = replace(results.timings[1], speedup=float("nan"), speedup_interval=(0, float("inf")), seconds=0)
    with matplotlib.rc_context({"text.usetex": True}):  # as a user's matplotlibrc may say
        assert "errors" in _topics(replace(results, cells=(cell,), timings=(timing,), measurements=()))


def test_no_label_overlaps_another_or_leaves_the_figure(runs):
    results = merged(runs)
    rows = (*results.cells, *results.timings)
    more = (
        replace(row, backend=f"{row.backend}_{n}") for n in range(8) for row in rows if row.scenario == "iou"
    )
    titles = []
    for topic, number, figure in figures.figures(Summary.of(results.with_rows(more)), runs):
        titles.append((topic.name, number))
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        texts = [text for text in figure.findobj(Text) if text.get_visible() and text.get_text()]
        boxes = [(text, text.get_window_extent(canvas.get_renderer())) for text in texts]
        for text, box in boxes if topic.name != "partition" else ():  # its axes hide their ticks
            assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max), text
        level = [(text, box) for text, box in boxes if not text.get_rotation() and topic.name != "partition"]
        assert [(a, b) for (a, first), (b, second) in combinations(level, 2) if first.overlaps(second)] == []
    assert ("speedup", 2) in titles
