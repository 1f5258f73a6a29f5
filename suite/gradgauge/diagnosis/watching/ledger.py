"""A watched run's output folder, which its processes and other runs share. Nothing here imports torch."""

import hashlib
import itertools
import os
import shutil
import uuid
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from gradgauge.base.util import machine
from gradgauge.results import Cell, Results, Verdict, load_results, save_results
from gradgauge.runner.output import OutputFolder

PROBE = "watch"
DEFAULT_EVERY = 1000
DEFAULT_OUTPUT = Path("outputs", "watch")
_PROCESSES = "processes"  # in a cell's evidence: those whose checks it rests on
_LAUNCH = ("SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")


def _setting(name: str, default: int) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdigit() else default


def _gravity(cell: Cell) -> tuple[bool, bool, int]:
    return cell.verdict.is_fault, cell.verdict is not Verdict.OK, cell.evidence.get("steps_run", 0)


def _merged(parts: list[tuple[int, Cell]]) -> Cell:
    """The gravest process speaks for all. Each comes with its rank."""
    parts = sorted(parts, key=lambda part: (_gravity(part[1]), -part[0]))
    (rank, cell), verdicts = parts[-1], {str(rank): each.verdict.value for rank, each in parts}
    notes = tuple(dict.fromkeys(note for _, each in parts for note in each.notes))
    evidence = {
        **cell.evidence,
        _PROCESSES: sorted(x for _, each in parts for x in each.evidence[_PROCESSES]),
    }
    if len(verdicts) == 1:
        return replace(cell, notes=notes, evidence=evidence)
    detail = f"{cell.detail} That is rank {rank}'s result, and no other rank's is worse."
    return replace(
        cell, detail=detail, notes=notes, evidence={**evidence, "ranks": dict(sorted(verdicts.items()))}
    )


def _beside(stored: Iterable[Cell], own: Iterable[Cell], processes: set[str]) -> Iterable[Cell]:
    """The stored cells that stay. Another run's fault always does, under params of its own if need be."""
    keys = {cell.key for cell in own}
    for cell in stored:
        writers = cell.evidence.get(_PROCESSES, ["earlier"])
        if cell.probe == PROBE and processes.issuperset(writers):
            continue
        if cell.key not in keys:
            yield cell
        elif cell.verdict.is_fault:
            yield replace(cell, params={**cell.params, "run": writers[0]})


class Ledger:
    """Each process keeps a file of its own, and rewrites `results.json` from all of its run's."""

    def __init__(self, folder: Path) -> None:
        self.output = OutputFolder(folder.expanduser().absolute())  # the script may change its folder
        under_srun = "SLURM_STEP_ID" in os.environ
        self.rank = _setting("RANK", _setting("SLURM_PROCID", 0) if under_srun else 0)
        self.ranks = _setting("WORLD_SIZE", _setting("SLURM_NTASKS", 1) if under_srun else 1)
        first = self.rank - _setting("LOCAL_RANK", 0)
        self._on_this_machine = range(first, first + _setting("LOCAL_WORLD_SIZE", 1))
        launch = str([os.environ.get(name) for name in _LAUNCH] if self.ranks > 1 else uuid.uuid4())
        self._parts = self.output.folder / f".watch-{hashlib.sha256(launch.encode()).hexdigest()[:12]}"
        self._home, self._first_process = Path.cwd(), os.getpid()
        self._begin()
        with self.output.lock:  # a launcher may give the next run the same address
            for stale in self._parts.glob(f"{self.rank}-*"):
                stale.unlink()

    def _begin(self) -> None:
        self._process, self._name = os.getpid(), uuid.uuid4().hex[:8]
        self._cells: dict[tuple[str, ...], Cell] = {}

    @cached_property
    def _environment(self) -> dict[str, object]:
        devices = (cell.params["device"] for cell in self._cells.values())
        return machine.environment(next(devices, "cpu"), self._home)

    def case_file(self, stem: str) -> Path:
        """A new, empty `.py` file and its `.pt` file, which only their owner can read."""
        folder, stem = self.output.folder / "cases", f"{stem}{f'_rank{self.rank}' * (self.ranks > 1)}"
        folder.mkdir(exist_ok=True)
        with self.output.lock:
            stems = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
            pairs = ([folder / f"{each}{suffix}" for suffix in (".py", ".pt")] for each in stems)
            files = next(pair for pair in pairs if not any(map(os.path.lexists, pair)))
            for file in files:
                file.touch(0o600, exist_ok=False)
        return files[0]

    def add(self, *cells: Cell) -> Results:
        """Returns what all the processes of this run have found so far."""
        if self._process != os.getpid():
            self._begin()
        self._cells |= {x.key: replace(x, evidence={**x.evidence, _PROCESSES: [self._name]}) for x in cells}
        own = Results(self._environment, tuple(self._cells.values()))
        with self.output.lock:
            if self.ranks > 1 or self._process != self._first_process:
                self._parts.mkdir(exist_ok=True)
                save_results(own, self._parts / f"{self.rank}-{self._name}.json")
            parts = {file.stem: load_results(file) for file in self._parts.glob("*.json")}
            alike: dict[tuple[str, ...], list[tuple[int, Cell]]] = {}
            for stem, part in {**parts, f"{self.rank}-{self._name}": own}.items():
                for cell in part.cells:
                    alike.setdefault(cell.key, []).append((int(stem.partition("-")[0]), cell))
            results = replace(own, cells=tuple(map(_merged, alike.values())))
            stored = self.output.stored() or Results(results.environment)
            processes = {self._name, *(stem.partition("-")[2] for stem in parts)}
            others = replace(stored, cells=tuple(_beside(stored.cells, results.cells, processes)))
            save_results(results.merged(others), self.output.file)
        return results

    def close(self) -> Results | None:
        """None while another rank on this machine runs on: torchrun would kill it if this one failed."""
        self.add()
        if self.ranks > 1:
            with self.output.lock:
                (self._parts / f"{self.rank}-done").touch()
                if not all((self._parts / f"{rank}-done").exists() for rank in self._on_this_machine):
                    return None
        results = self.add()
        if self.ranks == 1:
            shutil.rmtree(self._parts, ignore_errors=True)
        return results
