"""What changed from one release of torch, or one results file, to the next."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from gradgauge.report.labels import Labels, counted, grouped, times
from gradgauge.report.runs import Run
from gradgauge.results import Cell, Results, Row, Verdict
from gradgauge.results.comparison import SpeedChange, VerdictChange, compare
from gradgauge.results.rows import RELEASE, in_release_order

HEADINGS = {"worse": "What got worse", "better": "What got better", "changed": "Other changes"}
_MOST_NAMED = 4


def _says_something(cell: Cell) -> bool:
    return cell.verdict.is_judged or cell.verdict is Verdict.NOT_COMPILED


def _direction(old: Cell, new: Cell) -> str:
    if VerdictChange(old, new).is_regression:
        return "worse"
    return "better" if VerdictChange(new, old).is_regression else "changed"


@dataclass(frozen=True)
class ChangedCell:
    """`found` has each column's cell with its environment, or None where that column did not run it."""

    latest: Cell
    found: Sequence[tuple[Cell, Mapping[str, Any]] | None]

    @property
    def compared(self) -> dict[int, Cell]:
        """By column. A cell that is unavailable or inconclusive is neither better nor worse than another."""
        return {n: each[0] for n, each in enumerate(self.found) if each and _says_something(each[0])}

    @property
    def steps(self) -> dict[tuple[int, int], str]:
        """The direction between each two neighbouring columns that differ."""
        neighbours = pairwise(self.compared.items())
        return {(m, n): _direction(a, b) for (m, a), (n, b) in neighbours if a.verdict is not b.verdict}

    @property
    def direction(self) -> str:
        return min(self.steps.values(), key=list(HEADINGS).index)


@dataclass(frozen=True)
class Changes:
    """Several runs, or the releases of one, as the columns of a table.

    Attributes:
        columns: One for each version of torch, oldest first, or for each file if versions repeat.
        rows: Every cell, whether it changed or not.
        speeds: Each change beyond the noise, after the headings of the two columns that it lies between.
        timings: How many speed-ups were compared.
    """

    by_torch: bool
    columns: Sequence[Run]
    rows: Sequence[ChangedCell]
    speeds: Sequence[tuple[str, str, SpeedChange]]
    timings: int
    labels: Labels

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Changes":
        by_version = _by_torch_version(runs)
        columns = by_version or runs
        by_key = [
            {cell.key_in_any_release if by_version else cell.key: cell for cell in run.results.cells}
            for run in columns
        ]
        rows = []
        for key, latest in {key: cell for held in by_key for key, cell in held.items()}.items():
            found = [
                (held[key], run.results.environment_of(held[key])) if key in held else None
                for run, held in zip(columns, by_key, strict=True)
            ]
            rows.append(ChangedCell(latest, found))
        speeds, timings = [], 0
        for old, new in pairwise(run for run in columns if run.results.timings):
            timed = compare(_with_right_timings(old.results), _with_right_timings(new.results))
            speeds += [(old.name, new.name, change) for change in timed.speeds]
            timings += len(timed.noise)
        labels = Labels(*(run.results for run in columns))
        return cls(bool(by_version), columns, rows, speeds, timings, labels)

    @property
    def versions(self) -> list[str]:
        return [run.name for run in self.columns]

    @property
    def cells(self) -> list[ChangedCell]:
        """Those that changed, with the ones that got worse first."""
        changed = (row for row in self.rows if row.steps)
        return sorted(changed, key=lambda row: list(HEADINGS).index(row.direction))

    @property
    def headline(self) -> str:
        compared = sum(len(row.compared) > 1 for row in self.rows)
        directions = [set(row.steps.values()) for row in self.rows]
        worse, better = (sum(each in found for found in directions) for each in ("worse", "better"))
        partly = sum(1 < len(row.compared) < len(self.columns) for row in self.rows)
        verdicts = f"{compared:,} of {counted(len(self.rows), 'cell')} could be compared"
        verdicts += f", {partly:,} of them only between some versions" * bool(partly)
        verdicts += f": {worse:,} got worse and {better:,} got better." if compared else "."
        if not self.timings:
            return f"{verdicts} No speed was compared."
        slower = sum(change.is_regression for _, _, change in self.speeds)
        speeds = f"{slower:,} fell and {len(self.speeds) - slower:,} rose beyond the noise"
        return f"{verdicts} Of {counted(self.timings, 'speed-up')}, {speeds}."

    def name(self, row: Row) -> str:
        case = self.labels.case(row, without=RELEASE if self.by_torch else None)
        return f"{case}, {self.labels.backend(row)}{f', {row.probe}' if isinstance(row, Cell) else ''}"

    def of_verdicts(self, direction: str) -> Iterator[str]:
        for row in self.cells:
            for old, new in (columns for columns, found in row.steps.items() if found == direction):
                before, after = row.compared[old], row.compared[new]
                yield (
                    f"{self.name(after)}: {before.verdict} in {self.versions[old]}, "
                    f"{after.verdict} in {self.versions[new]}."
                )

    def of_speeds(self, direction: str) -> Iterator[str]:
        for old, new, change in self.speeds:
            if direction == ("worse" if change.is_regression else "better"):
                yield (
                    f"{self.name(change.new)}: {times(change.old)} eager's speed in {old}, "
                    f"{times(change.new)} in {new}."
                )

    @property
    def not_compared(self) -> list[str]:
        """For each column, the cells that it says nothing of, and why."""
        sentences = []
        for number, version in enumerate(self.versions):
            silent = [(row.latest, row.found[number]) for row in self.rows if number not in row.compared]
            for why, alike in grouped(silent, lambda each: _why_not(each[1] and each[1][0])).items():
                cases = _some([self.labels.case(cell, without=RELEASE) for cell, _ in alike])
                backends = _some([self.labels.backend(cell) for cell, _ in alike])
                sentences.append(f"{version}, {counted(len(alike), 'cell')} ({cases}; {backends}): {why}")
        return sentences


def _why_not(cell: Cell | None) -> str:
    if cell is None:
        return "not run."
    return f"{cell.verdict}. {cell.detail}" if cell.verdict is Verdict.UNAVAILABLE else f"{cell.verdict}."


def _some(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _with_right_timings(results: Results) -> Results:
    return Results(results.environment, timings=tuple(t for t in results.timings if not results.objection(t)))


def _by_torch_version(runs: Sequence[Run]) -> list[Run]:
    """One run for each version. Empty unless there are several, and no version has a cell in two files."""
    versions: dict[str, Results] = {}
    for part in (part for run in runs for part in run.results.by_release()):
        version = str(part.environment.get("torch", "?"))
        if earlier := versions.get(version):
            if {cell.key_in_any_release for cell in earlier.cells} & {
                c.key_in_any_release for c in part.cells
            }:
                return []
            part = earlier.merged(part)
        versions[version] = part
    ordered = sorted(versions, key=in_release_order)
    plain = [version.partition("+")[0] for version in ordered]
    names = plain if len(set(plain)) == len(plain) else ordered  # a build is named only to tell two apart
    columns = [Run(f"torch {name}", versions[version]) for name, version in zip(names, ordered, strict=True)]
    return columns if columns[1:] else []
