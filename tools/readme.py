"""The README's table and picture, from the results that are committed. The picture needs Chromium.

python tools/readme.py
"""

import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

from gradgauge import load_results
from gradgauge.report.files import write_report
from gradgauge.report.labels import kind
from gradgauge.report.runs import Run
from gradgauge.results import Results, Verdict
from gradgauge.results.rows import BASELINE

ROOT = Path(__file__).parents[1]
TABLE = re.compile(r"^\| Backend \|.*?\n(?!\|)", re.MULTILINE | re.DOTALL)
_KINDS = {"pass": "`ok`", "silent": "Silently wrong", "loud": "Fails aloud", "unjudged": "Not judged"}


def _runs() -> list[Run]:
    return [Run(name, load_results(ROOT / "results" / name)) for name in ("full.json", "models-2.13.json")]


def _first_order(results: Results, backend: str) -> str:
    """How many cases pass that probe, and the median speed-up among them."""
    cells = [cell for cell in results.cells if (cell.backend, cell.probe) == (backend, "first_order")]
    right = {cell.pair for cell in cells if cell.verdict is Verdict.OK}
    speedups = [timing.speedup for timing in results.timings if timing.pair in right]
    count = f"{len(right)} of {len(cells)}" if cells else ""
    return f"{count}, {median(speedups):.2f}x" if speedups else count


def _row(backend: str, matrix: Results, models: Results) -> Iterator[str]:
    counts = Counter(kind(cell.verdict) for cell in matrix.cells if cell.backend == backend)
    yield f"`{backend}`"
    yield from (str(counts[key]) for key in _KINDS)
    yield from (_first_order(results, backend) for results in (matrix, models))


def table() -> str:
    matrix, models = (run.results for run in _runs())
    backends = {cell.backend for cell in matrix.cells if cell.verdict is not Verdict.UNAVAILABLE} - {BASELINE}
    head = ("Backend", *_KINDS.values(), "Scenarios", "Real models")
    rows = (head, ["---"] * len(head), *(_row(backend, matrix, models) for backend in sorted(backends)))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def draw_grid() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1366, "height": 720}, offline=True)
        page.goto(write_report(_runs(), Path(folder)).as_uri())
        page.locator("table.grid").screenshot(path=ROOT / "docs" / "grid.png")


if __name__ == "__main__":
    draw_grid()
    readme = ROOT / "README.md"
    readme.write_text(TABLE.sub(lambda _: table(), readme.read_text(encoding="utf-8")), encoding="utf-8")
