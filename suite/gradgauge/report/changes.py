"""What changed from one torch version, or one results file, to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from gradgauge.report.runs import Run
from gradgauge.results import Cell, Results
from gradgauge.results.comparison import SpeedChange, VerdictChange, compare


@dataclass(frozen=True)
class ChangedCell:
    """`found` has each version's cell with its environment, or None where that version did not run it."""

    latest: Cell
    found: Sequence[tuple[Cell, Mapping[str, Any]] | None]

    @property
    def direction(self) -> str:
        first = next(each[0] for each in self.found if each)
        if VerdictChange(first, self.latest).is_regression:
            return "worse"
        return "better" if VerdictChange(self.latest, first).is_regression else ""


@dataclass(frozen=True)
class Changes:
    """Several runs as the columns of a table.

    Attributes:
        versions: A heading for each column: its torch version, or its file's name if versions repeat.
        speeds: Each change beyond the noise, after the headings of the two columns that it lies between.
    """

    by_torch: bool
    versions: Sequence[str]
    cells: Sequence[ChangedCell]
    speeds: Sequence[tuple[str, str, SpeedChange]]

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Changes":
        by_version = _by_torch_version(runs)
        columns = by_version or runs
        by_key = [{cell.key: cell for cell in run.results.cells} for run in columns]
        cells = []
        for key, latest in {key: cell for held in by_key for key, cell in held.items()}.items():
            found = [
                (held[key], run.results.environment_of(held[key])) if key in held else None
                for run, held in zip(columns, by_key, strict=True)
            ]
            if len({each[0].verdict for each in found if each}) > 1:
                cells.append(ChangedCell(latest, found))
        cells.sort(key=lambda cell: ("worse", "", "better").index(cell.direction))
        speeds = [
            (old.name, new.name, change)
            for old, new in pairwise(run for run in columns if run.results.timings)
            for change in compare(old.results, new.results).speeds
            if not (old.results.objection(change.old) or new.results.objection(change.new))
        ]
        return cls(bool(by_version), [run.name for run in columns], cells, speeds)


def _by_torch_version(runs: Sequence[Run]) -> list[Run]:
    """One run for each version. Empty unless there are several, and no version has a cell twice."""
    versions: dict[str, Results] = {}
    for run in runs:
        name = f"torch {run.results.environment.get('torch', '?')}"
        if earlier := versions.get(name):
            if {cell.key for cell in earlier.cells} & {cell.key for cell in run.results.cells}:
                return []
            versions[name] = earlier.merged(run.results)
        else:
            versions[name] = run.results
    return [Run(*each) for each in versions.items()] if len(versions) > 1 else []
