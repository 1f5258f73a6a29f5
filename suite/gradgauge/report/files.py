"""Writing every form of a report into a folder."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gradgauge.base.util.own_files import LIST, OwnFiles
from gradgauge.errors import UsageError
from gradgauge.report import figures
from gradgauge.report.junit import junit
from gradgauge.report.labels import writable
from gradgauge.report.markdown import markdown
from gradgauge.report.page import page
from gradgauge.report.runs import Run, merged
from gradgauge.report.summary import Summary
from gradgauge.report.tables import cells_csv, timings_csv

_REPORT_FILE = re.compile(
    rf"figures/({'|'.join(topic.name for topic in figures.TOPICS)})(-\d+)?\.(svg|png)"
    r"|report\.md|(cells|timings)\.csv|junit\.xml|index\.html"
)
_WRITING_SECONDS = 2
_MANUAL = "manual/index.html"


def write_report(runs: Sequence[Run], folder: Path) -> Path:
    """Write the dashboard, its figures, Markdown, CSV and JUnit XML. Returns the dashboard's path.

    Where the user has a file of the same name, the report's gets `-gradgauge` in its own.
    """
    summary = Summary.of(merged(runs))
    drawn = figures.draw(summary, runs)
    manual = _MANUAL if (folder / _MANUAL).is_file() else None
    try:
        own = OwnFiles(folder, _of_unlisted_report(folder))
        stems = [own.stem_for(f"figures/{picture.name}", ".svg", ".png") for picture in drawn]
        pictures = [replace(each, name=Path(stem).name) for each, stem in zip(drawn, stems, strict=True)]
        texts = {
            ("report", ".md"): markdown(summary),
            ("cells", ".csv"): cells_csv(summary.results),
            ("timings", ".csv"): timings_csv(summary.results),
            ("junit", ".xml"): junit(summary.results),
            ("index", ".html"): writable(page(summary, pictures, runs, manual)),
        }
        files = {own.stem_for(*name) + name[1]: text.encode() for name, text in texts.items()}
        for stem, picture in zip(stems, pictures, strict=True):
            files |= {f"{stem}.svg": picture.svg, f"{stem}.png": picture.png}
        own.replace_all(files)
    except OSError as error:
        raise UsageError(
            f"Cannot write the report to {folder}: {error.strerror}. Free space or choose another folder."
        ) from None
    return folder / f"{own.stem_for('index', '.html')}.html"


def _of_unlisted_report(folder: Path) -> list[str]:
    """A stored report may have no list. Its files are those that were written together with its page."""
    index = folder / "index.html"
    if (folder / LIST).exists() or not (index.is_file() and b"<title>gradgauge: " in index.read_bytes()):
        return []
    files = {
        path.relative_to(folder).as_posix(): path for path in (*folder.glob("*"), *folder.glob("figures/*"))
    }
    return [
        name
        for name, path in files.items()
        if _REPORT_FILE.fullmatch(name)
        and abs(path.lstat().st_mtime - index.stat().st_mtime) < _WRITING_SECONDS
    ]
