"""Several results files, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from gradgauge.report.labels import machine
from gradgauge.results import Results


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
