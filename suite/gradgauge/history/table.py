"""The table of which known fault each torch version has."""

import re
from collections.abc import Collection, Sequence

from gradgauge.results import Cell, Results


def _word(cell: Cell) -> str:
    return f"**{cell.verdict}**" if cell.verdict.is_silent_fault else str(cell.verdict)


def _report(cell: Cell) -> str:
    address = re.search(r"https://\S+", " ".join(cell.notes))
    return f"[{address[0].rpartition('/')[2]}]({address[0]})" if address else ""


def known_fault_table(runs: Sequence[Results], scenarios: Collection[str]) -> str:
    """Markdown, with each cell's verdict at the newest commit that ran it. `runs` go from old to new."""
    latest: dict[str, dict[tuple[str, str, str], tuple[Cell, str]]] = {}
    for run in runs:
        for cell in run.cells:
            if cell.scenario in scenarios and run.environment["torch"]:
                column = latest.setdefault(run.environment["torch"], {})
                column[cell.case_label, cell.backend, cell.probe] = cell, run.environment["commit"][:8]
    versions = sorted(latest, key=lambda version: [int(part) for part in re.findall(r"\d+", version)])
    rows = {key: cell for version in versions for key, (cell, _) in latest[version].items()}
    lines = [["Case", "Backend", "Probe", *versions, "Public report"], ["---"] * (len(versions) + 4)]
    for key, cell in sorted(rows.items()):
        words = [_word(latest[each][key][0]) if key in latest[each] else "not run" for each in versions]
        lines.append([*(f"`{part}`" for part in key), *words, _report(cell)])
    verdicts = [[cell.verdict for cell, _ in latest[each].values()] for each in versions]
    counts = [str(sum(verdict.is_silent_fault for verdict in column)) for column in verdicts]
    lines.append(["Silent faults", "", "", *counts, ""])
    commits = sorted({commit for column in latest.values() for _, commit in column.values()})
    return (
        "# Known faults by torch version\n\n"
        f"`python -m gradgauge.history publish` writes this from asv's results for {', '.join(commits)}.\n"
        "Silent faults are in bold. Cases named `ok_*` are controls that only look wrong.\n\n"
        + "".join(f"| {' | '.join(line)} |\n" for line in lines)
    )
