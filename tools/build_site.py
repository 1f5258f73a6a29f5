"""The dashboard of the committed results, with the manual beside it: make site."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gradgauge import load_results
from gradgauge.report.files import write_report
from gradgauge.report.runs import Run

ROOT = Path(__file__).parents[1]
_PAGES = ("*.md", "LICENSE", "docs/*", "examples/*.*", "results/*.md", "results/findings/*.md")
# Where files hold the same row, the last one's is shown.
PUBLISHED = ("torch-2.8", "torch-2.14", "torch-2.16", "full", "models-2.13", "large")


def published() -> list[Run]:
    return [Run(f"{name}.json", load_results(ROOT / "results" / f"{name}.json")) for name in PUBLISHED]


def build_manual(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as pages:
        for file in (file for pattern in _PAGES for file in ROOT.glob(pattern)):
            (copy := Path(pages, file.relative_to(ROOT))).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
        command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", str(folder.resolve())]
        subprocess.run(command, cwd=ROOT, env={**os.environ, "MANUAL_PAGES": pages}, check=True)


if __name__ == "__main__":
    build_manual((site := Path(sys.argv[1])) / "manual")
    print(write_report(published(), site))
