"""Several results files, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from gradgauge.report.labels import machine
from gradgauge.results import Cell, Results


@dataclass(frozen=True)
class Run:
    name: str
    results: Results

    @property
    def label(self) -> str:
        commit = str(self.results.environment.get("commit") or "")[:10]
        return f"{self.name}: {machine(self.results.environment)}{f', commit {commit}' if commit else ''}"


def merged(runs: Sequence[Run]) -> Results:
    """Where two runs hold the same row, the later one's stands."""
    return reduce(Results.merged, (run.results for run in runs))


def changed_verdicts(runs: Sequence[Run]) -> list[tuple[Cell, list[Cell | None]]]:
    """Each cell on which the runs disagree, with what each run found."""
    by_key = [{cell.key: cell for cell in run.results.cells} for run in runs]
    latest = {key: cell for cells in by_key for key, cell in cells.items()}
    rows = ((cell, [cells.get(key) for cells in by_key]) for key, cell in latest.items())
    return [(cell, found) for cell, found in rows if len({each.verdict for each in found if each}) > 1]
