"""Writing every form of a report into a folder."""

import re
from collections.abc import Sequence
from pathlib import Path

from gradgauge.errors import UsageError
from gradgauge.report import figures
from gradgauge.report.junit import junit
from gradgauge.report.labels import writable
from gradgauge.report.markdown import markdown
from gradgauge.report.page import page
from gradgauge.report.runs import Run, merged
from gradgauge.report.summary import Summary
from gradgauge.report.tables import cells_csv, timings_csv
from gradgauge.util.files import replace_file

_OUR_FIGURES = re.compile(rf"({'|'.join(topic.name for topic in figures.TOPICS)})(-\d+)?\.(svg|png)")


def write_report(runs: Sequence[Run], folder: Path) -> Path:
    """Write the dashboard, its figures, Markdown, CSV and JUnit XML. Returns the dashboard's path."""
    summary = Summary.of(merged(runs))
    pictures = figures.draw(summary, runs)
    texts = {
        "report.md": markdown(summary),
        "cells.csv": cells_csv(summary.results),
        "timings.csv": timings_csv(summary.results),
        "junit.xml": junit(summary.results),
        "index.html": writable(page(summary, pictures, runs)),
    }
    files = {folder / name: text.encode() for name, text in texts.items()}
    for picture in pictures:
        files[folder / "figures" / f"{picture.name}.svg"] = picture.svg
        files[folder / "figures" / f"{picture.name}.png"] = picture.png
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, content)
        for path in (folder / "figures").glob("*"):
            if path not in files and _OUR_FIGURES.fullmatch(path.name):
                path.unlink()  # of an earlier report, whose data this one lacks
    except OSError as error:
        raise UsageError(
            f"Cannot write the report to {folder}: {error.strerror}. Free space or choose another folder."
        ) from None
    return folder / "index.html"
