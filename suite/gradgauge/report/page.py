"""The dashboard: one page that needs no other file and no network."""

import base64
import json
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from gradgauge.report.changes import Changes
from gradgauge.report.commands import explain_command, repro_command
from gradgauge.report.figures.canvas import Picture
from gradgauge.report.labels import grouped, kind, machine, marked, speedup, times
from gradgauge.report.runs import Run
from gradgauge.report.summary import Summary, speed
from gradgauge.report.terminal import duration
from gradgauge.results.rows import BASELINE


def _fact(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_fact, value)) or "none"
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _address(picture: Picture) -> str:
    # As an image, each SVG keeps its ids and styles to itself.
    return "data:image/svg+xml;base64," + base64.b64encode(picture.svg).decode()


def page(summary: Summary, pictures: Sequence[Picture], runs: Sequence[Run]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "address": _address,
        "duration": duration,
        "fact": _fact,
        "kind": kind,
        "machine": machine,
        "marked": marked,
        "explain_command": explain_command,
        "repro_command": repro_command,
        "speed": speed,
        "speedup": speedup,
        "times": times,
    }
    environment.globals["baseline"] = BASELINE
    return environment.get_template("page.html.jinja").render(
        summary=summary,
        results=summary.results,
        labels=summary.labels,
        numbers={cell.key: number for number, cell in enumerate(summary.results.cells)},
        figures=grouped(pictures, lambda picture: picture.topic),
        runs=runs,
        changes=Changes.of(runs),
    )
