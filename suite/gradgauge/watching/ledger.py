"""A watched run's output folder, which its ranks share. Nothing here imports torch."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from gradgauge.results import Cell, Results, Verdict, load_results, save_results
from gradgauge.runner.output import OutputFolder
from gradgauge.util import machine

PROBE = "watch"
DEFAULT_EVERY = 1000
DEFAULT_OUTPUT = Path("outputs", "watch")


def _setting(name: str, default: int) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdigit() else default


def _gravity(cell: Cell) -> tuple[bool, bool]:
    return cell.verdict.is_fault, cell.verdict is not Verdict.OK


def _merged(by_rank: dict[int, Cell]) -> Cell:
    """The gravest rank speaks for all."""
    rank = max(by_rank, key=lambda rank: _gravity(by_rank[rank]))
    cell, verdicts = by_rank[rank], {str(rank): each.verdict.value for rank, each in by_rank.items()}
    notes = dict.fromkeys(note for each in by_rank.values() for note in each.notes)
    return replace(
        cell,
        detail=f"{cell.detail} That is rank {rank}'s result, and no other rank's is worse.",
        notes=tuple(notes),
        evidence={**cell.evidence, "ranks": verdicts},
    )


class Ledger:
    """Each rank keeps a file of its own, and rewrites `results.json` from all of them."""

    def __init__(self, folder: Path) -> None:
        self.output = OutputFolder(folder.expanduser().absolute())  # the script may change its folder
        self.rank, self.ranks = _setting("RANK", 0), _setting("WORLD_SIZE", 1)
        first = self.rank - _setting("LOCAL_RANK", 0)
        self._on_this_machine = range(first, first + _setting("LOCAL_WORLD_SIZE", 1))
        self._cells: dict[tuple[str, ...], Cell] = {}
        self._home = Path.cwd()
        with self.output.lock:
            for suffix in (".json", ".done"):
                self._of(self.rank, suffix).unlink(missing_ok=True)
            self._others = stored = self.output.stored()  # the rows of other commands stay
        if stored:
            self._others = replace(stored, cells=tuple(c for c in stored.cells if c.probe != PROBE))

    def _of(self, rank: int, suffix: str) -> Path:
        return self.output.folder / f".rank-{rank}{suffix}"

    @cached_property
    def _environment(self) -> dict[str, object]:
        devices = (cell.params["device"] for cell in self._cells.values())
        return machine.environment(next(devices, "cpu"), self._home)

    def case_file(self, stem: str) -> Path:
        folder = self.output.folder / "cases"
        folder.mkdir(exist_ok=True)
        return folder / f"{stem}{f'_rank{self.rank}' * (self.ranks > 1)}.py"

    def add(self, *cells: Cell) -> Results:
        """Returns what all ranks have found so far."""
        self._cells |= {cell.key: cell for cell in cells}
        results = Results(self._environment, tuple(self._cells.values()))
        with self.output.lock:
            if self.ranks > 1:
                save_results(results, self._of(self.rank, ".json"))
                alike: dict[tuple[str, ...], dict[int, Cell]] = {}
                for rank in range(self.ranks):
                    file = self._of(rank, ".json")
                    for cell in load_results(file).cells if file.exists() else ():
                        alike.setdefault(cell.key, {})[rank] = cell
                results = replace(results, cells=tuple(map(_merged, alike.values())))
            save_results(results.merged(self._others or results), self.output.file)
        return results

    def close(self) -> Results | None:
        """None while another rank on this machine runs on: torchrun would kill it if this one failed."""
        self.add()
        if self.ranks > 1:
            with self.output.lock:
                self._of(self.rank, ".done").touch()
                if not all(self._of(rank, ".done").exists() for rank in self._on_this_machine):
                    return None
        return self.add()
