"""The dashboard: one page that needs no other file and no network. Its script shows one view at a time."""

import base64
import gzip
import json
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from gradgauge.report.changes import Changes
from gradgauge.report.figures.canvas import Picture
from gradgauge.report.labels import writable
from gradgauge.report.page.content import content
from gradgauge.report.runs import Run
from gradgauge.report.summary import Summary


def _packed(value: object) -> str:
    text = writable(json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")))
    return base64.b64encode(gzip.compress(text.encode(), mtime=0)).decode()


def page(
    summary: Summary, pictures: Sequence[Picture], runs: Sequence[Run], manual: str | None = None
) -> str:
    """`manual` is the address of the manual, if one lies beside the page."""
    environment = Environment(loader=PackageLoader(__name__, "."), autoescape=True, undefined=StrictUndefined)
    changes = Changes.of(runs)
    return environment.get_template("page.html.jinja").render(
        summary=summary,
        changes=changes,
        manual=manual,
        content=_packed(content(summary, changes, pictures, runs)),
        pictures=_packed({picture.name: picture.svg.decode() for picture in pictures}),
    )
