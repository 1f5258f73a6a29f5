"""`gradgauge report`."""

import argparse
import os
from pathlib import Path

from gradgauge.report import terminal
from gradgauge.report.runs import Run
from gradgauge.results import load_results
from gradgauge.results.store import FILE_NAME


def add_arguments(parser: argparse.ArgumentParser) -> None:
    purpose = "results files or output folders, oldest first; several are merged and compared"
    parser.add_argument("files", nargs="+", type=Path, metavar="RESULTS.json", help=purpose)
    purpose = "for index.html, figures/, report.md, cells.csv, timings.csv and junit.xml"
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help=purpose)


def _names(files: list[Path]) -> list[str]:
    """What tells the files apart. The rest of a path does not belong on a page that may be published."""
    paths = [file.expanduser().absolute() for file in files]
    paths = [path.parent if path.name == FILE_NAME else path for path in paths]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def main(arguments: argparse.Namespace) -> int:
    from gradgauge.report.files import write_report

    files = arguments.files
    runs = [Run(name, load_results(file)) for name, file in zip(_names(files), files, strict=True)]
    page = write_report(runs, arguments.output.expanduser())
    terminal.console().print(terminal.text(f"Dashboard: {page}"), soft_wrap=True)
    return 0
