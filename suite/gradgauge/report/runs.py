"""Several results files, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from gradgauge.report.labels import machine
from gradgauge.results import Results, Row
from gradgauge.results.rows import in_release_order


@dataclass(frozen=True)
class Run:
    name: str
    results: Results

    @property
    def label(self) -> str:
        found = [*map(self.results.environment_of, self.results.rows)] or [self.results.environment]
        commits = list(dict.fromkeys(str(each["commit"])[:10] for each in found if each.get("commit")))
        named = f", commit{'s' * bool(commits[1:])} {', '.join(commits)}" if commits else ""
        return f"{self.name}: {machine(self.results.environment)}{named}"


def merged(runs: Sequence[Run]) -> Results:
    """Where two runs hold the same row, the later one's stands. A case's releases come together."""
    results = reduce(Results.merged, (run.results for run in runs))
    if not any(row.release for row in results.rows):
        return results
    cases = {case: rank for rank, case in enumerate(dict.fromkeys(row.case_label for row in results.rows))}

    def place(row: Row) -> tuple[int, list[int]]:
        return cases[row.case_label], in_release_order(row.release or "")

    return Results(results.environment).with_rows(sorted(results.rows, key=place))
