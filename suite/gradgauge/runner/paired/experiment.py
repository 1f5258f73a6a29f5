"""Judging two versions, and then timing them against each other."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradgauge.base.util import machine
from gradgauge.results import Results, Verdict
from gradgauge.results.parsing import parse
from gradgauge.runner.locks import timing_turn
from gradgauge.runner.paired.estimate import FEWEST_PAIRS, MOST_PAIRS, Estimate
from gradgauge.runner.paired.process import SideProcess
from gradgauge.runner.paired.versions import Version
from gradgauge.runner.specs import BackendSpec
from gradgauge.runner.timing import Race, race

TIMED_PROBE = "first_order"


def why_untimed(results: Results) -> str | None:
    for cell in results.cells:
        if cell.probe == TIMED_PROBE and (cell.verdict.is_loud_fault or cell.verdict is Verdict.UNAVAILABLE):
            return f"{cell.verdict}. {cell.detail}"
    return None


@dataclass(frozen=True)
class PairedRun:
    """`import_path` has the folders that both versions share, such as a config folder."""

    old: Version
    new: Version
    backend: BackendSpec
    device: str | None
    timeout: float
    import_path: Sequence[os.PathLike[str]] = ()

    def judge(self, probes: Sequence[str]) -> list[Results]:
        """One version after the other, so that the second finds the compile caches filled."""
        found = []
        for version in (self.old, self.new):
            # Each cell has its own time limit there.
            with self._start(version, float("inf"), task="judge", probes=probes) as side:
                found.append(parse(side.reply().encode(), f"The answer of {version.name}"))
        return found

    def time(self, device: str, seconds: float, threshold: float) -> tuple[Estimate, list[Race]]:
        """In each race, the new version is the baseline, so that its `speedup` is new seconds over old."""
        races: list[Race] = []
        while True:
            races.append(self._pair(len(races), device, seconds))
            if len(races) >= FEWEST_PAIRS:
                estimate = Estimate.of([each.speedup for each in races])
                if estimate.is_settled(threshold) or len(races) == MOST_PAIRS:
                    return estimate, races

    def _pair(self, number: int, device: str, seconds: float) -> Race:
        cores = machine.cores()
        core = cores[number // 2 % len(cores)] if hasattr(os, "sched_setaffinity") else None
        order = -1 if number % 2 else 1  # whatever starting first is worth goes to each in turn
        first, second = (self.old, self.new)[::order]
        with (
            self._start(first, self.timeout, task="time", core=core) as one,
            self._start(second, self.timeout, task="time", core=core) as other,
        ):
            old, new = (one, other)[::order]
            old.reply()
            new.reply()
            with timing_turn(device):
                return race(new.turn, old.turn, seconds)

    def _start(self, version: Version, patience: float, **task: Any) -> SideProcess:
        request = {
            "folder": version.folder,
            "import_path": [*version.import_path, *self.import_path],
            "source": vars(version.source),
            "backend": {name: getattr(self.backend, name) for name in ("name", "config", "options")},
            "device": self.device,
            "timeout": self.timeout,
        }
        return SideProcess(version, request | task, patience)
