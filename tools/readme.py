"""The README's table and picture, from the committed results at the large size. The picture needs Chromium.

python tools/readme.py
"""

import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

from build_site import ROOT, published
from playwright.sync_api import sync_playwright

from gradgauge.report.page import page
from gradgauge.report.runs import merged
from gradgauge.report.summary import BackendSummary, CaseSummary, Summary

OURS = "joint_inductor"
TABLE = re.compile(r"^\| Backend \|.*?\n(?!\|)", re.MULTILINE | re.DOTALL)
_HEADINGS = ("Backend", "Right", "Speed-up where right", "Best or tied", "Faster than ours on")


def _speedup(block: CaseSummary, backend: str) -> float:
    """Zero unless the backend is right."""
    line = next((line for line in block.lines if line.backend == backend and backend in block.right), None)
    return line.standing.timing.speedup if line and line.standing else float(backend == "eager")


def _row(backend: str, blocks: list[CaseSummary]) -> Iterator[str]:
    tried: list[tuple[CaseSummary, BackendSummary]] = [
        (block, line) for block in blocks for line in block.lines if line.backend == backend
    ]
    speeds = [x.standing.timing.speedup for block, x in tried if x.standing and backend in block.right]
    yield f"`{backend}`" + " (ours)" * (backend == OURS)
    yield f"{sum(backend in block.right for block, _ in tried)} of {len(tried)}" if tried else ""
    yield f"{geometric_mean(speeds):.2f}x" if speeds else ""
    yield str(sum(backend in (block.winner, *block.ties) for block in blocks))
    yield ", ".join(
        block.lines[0].row.scenario for block in blocks if _speedup(block, backend) > _speedup(block, OURS)
    )


def _is_headline(block: CaseSummary) -> bool:
    """A GPU's speed-ups would not belong in one mean with a processor's."""
    params = block.lines[0].row.params
    return (params["size"], params["device"]) == ("large", "cpu")


def table() -> str:
    blocks = [x for x in Summary.of(merged(published())).blocks if _is_headline(x)]
    backends = sorted({"eager", *(line.backend for block in blocks for line in block.lines)})
    rows = (_HEADINGS, ["---"] * len(_HEADINGS), *(_row(backend, blocks) for backend in backends))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def draw_grid() -> None:
    runs = published()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        (file := Path(folder, "index.html")).write_text(page(Summary.of(merged(runs)), [], runs), "utf-8")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 1200, "height": 1600}, offline=True)
        tab.goto(file.as_uri())
        tab.locator("table.grid").screenshot(path=ROOT / "docs" / "grid.png")


if __name__ == "__main__":
    draw_grid()
    readme = ROOT / "README.md"
    readme.write_text(TABLE.sub(lambda _: table(), readme.read_text(encoding="utf-8")), encoding="utf-8")
