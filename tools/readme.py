"""The README's table and picture, from the results that are committed. The picture needs Chromium.

make run ARGS=output=outputs/default && cp outputs/default/results.json results/default.json
python tools/readme.py
"""

import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import sync_playwright

from gradgauge import load_results
from gradgauge.report.files import write_report
from gradgauge.report.runs import Run
from gradgauge.report.summary import BackendSummary, CaseSummary, Summary
from gradgauge.results.rows import BASELINE

ROOT = Path(__file__).parents[1]
TABLE = re.compile(r"^\| Scenario \|.*?\n(?!\|)", re.MULTILINE | re.DOTALL)


def _named(line: BackendSummary) -> str:
    """With its faulty probes, unless it fails on every one."""
    faulty = [probe for probe, cell in line.cells.items() if cell.verdict.is_fault]
    return f"`{line.backend}`" + (f" ({', '.join(faulty)})" if 0 < len(faulty) < len(line.cells) else "")


def _row(block: CaseSummary) -> Iterator[str]:
    others = [
        (line, line.gravest.verdict) for line in block.lines if line.backend != BASELINE and line.gravest
    ]
    yield f"`{block.case}`"
    yield ", ".join(_named(line) for line, _ in others if line.backend in block.right)
    yield ", ".join(_named(line) for line, verdict in others if verdict.is_silent_fault)
    yield ", ".join(_named(line) for line, verdict in others if verdict.is_loud_fault)
    fastest = block.best and block.line_of(block.best.backend)
    yield (
        f"`{block.best.backend}`, {block.best.speedup:.1f}x"
        if block.best and fastest and fastest.is_faster
        else "`eager`"
    )


def table() -> str:
    blocks = Summary.of(load_results(ROOT / "results" / "default.json")).blocks
    head = ("Scenario", "Right", "Silently wrong", "Raises", "Fastest that is right")
    rows = (head, ["---"] * len(head), *(_row(block) for block in blocks if block.best))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def draw_grid() -> None:
    runs = [Run(name, load_results(ROOT / "results" / name)) for name in ("default.json", "models-2.13.json")]
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 720}, offline=True)
        page.goto(write_report(runs, Path(folder)).as_uri())
        page.locator("table.grid").screenshot(path=ROOT / "docs" / "grid.png")


if __name__ == "__main__":
    draw_grid()
    readme = ROOT / "README.md"
    readme.write_text(TABLE.sub(lambda _: table(), readme.read_text(encoding="utf-8")), encoding="utf-8")
