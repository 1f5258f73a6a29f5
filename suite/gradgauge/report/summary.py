"""What the page and the Markdown both say: the answer, and the matrix behind it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from gradgauge.report.labels import (
    Labels,
    against_eager,
    counted,
    grouped,
    is_ours,
    kind,
    machine,
    probes_of,
    speedup,
)
from gradgauge.results import Cell, Results, Row, Standing, Timing, Verdict
from gradgauge.results.rows import BASELINE

_KINDS = {"pass": "ok", "silent": "silently wrong", "loud": "failed aloud", "unjudged": "not judged"}


def gravity(cell: Cell) -> tuple[bool, ...]:
    """Faults, then fallbacks to eager, then passes, and last the cells that say nothing."""
    verdict = cell.verdict
    return verdict.is_silent_fault, verdict.is_fault, verdict is Verdict.NOT_COMPILED, verdict is Verdict.OK


@dataclass(frozen=True)
class BackendSummary:
    """One backend in one case. Its `basis` are the cells that decide whether it is right."""

    backend: str
    row: Row
    cells: Mapping[str, Cell]
    basis: Sequence[Cell]
    standing: Standing | None

    @property
    def credited(self) -> str:
        return f"{self.backend} (ours)" if is_ours(self.row.backend) else self.backend

    @property
    def gravest_first(self) -> list[Cell]:
        return sorted(self.basis, key=gravity, reverse=True)

    @property
    def gravest(self) -> Cell | None:
        return next(iter(self.gravest_first), None)

    @property
    def is_faster(self) -> bool:
        if self.standing is None or self.standing.objection:
            return False
        return self.standing.timing.backend != BASELINE and self.standing.timing.speedup_interval[0] > 1

    @property
    def was_tried(self) -> bool:
        """Whether its speed is known, or else why it cannot win on this machine."""
        verdict = self.gravest.verdict if self.gravest else Verdict.INCONCLUSIVE
        return self.standing is not None if verdict is Verdict.OK else verdict is not Verdict.INCONCLUSIVE


@dataclass(frozen=True)
class CaseSummary:
    """One case: a scenario at one set of params.

    Attributes:
        best: The fastest backend that is right among those that were timed, if there is one.
        right: Every backend that is right.
        untried: The backends in these results that might beat `best`, for all that is known.
    """

    case: str
    lines: list[BackendSummary]
    best: Timing | None
    right: list[str]
    untried: list[str]

    @property
    def use(self) -> str | None:
        return next((cell.use for line in self.lines for cell in line.cells.values() if cell.use), None)

    @property
    def winner(self) -> str | None:
        """Every timing has eager as its baseline, so eager needs no row of its own to win."""
        timed = [(line, line.standing.timing) for line in self.lines if line.standing]
        best = next((line for line, timing in timed if timing is self.best), None)
        has_eager = any(line.row.backend == BASELINE for line in self.lines)
        if best and (best.is_faster or has_eager):
            return best.backend
        return BASELINE if timed and not has_eager else None

    @property
    def ties(self) -> list[str]:
        """The other backends that are right and faster than eager, and not surely slower than `best`."""
        floor = self.best.speedup_interval[0] if self.best else math.inf
        timed = ((line, line.standing.timing) for line in self.lines if line.standing and line.is_faster)
        return [line.backend for line, x in timed if x is not self.best and x.speedup_interval[1] >= floor]

    @property
    def claim(self) -> str:
        """What may be said of `best`."""
        if self.untried:
            return f"The best of the backends tried. Not tried: {', '.join(self.untried)}."
        ran = [
            line for line in self.lines if not (line.gravest and line.gravest.verdict is Verdict.UNAVAILABLE)
        ]
        return f"The fastest that is right, of the {counted(len(ran), 'backend')} that ran."

    @property
    def silently_wrong(self) -> list[tuple[str, Cell]]:
        """Each backend with a silent fault, and the first cell that shows one."""
        faults = (
            [cell for cell in line.cells.values() if cell.verdict.is_silent_fault] for line in self.lines
        )
        return [(line.backend, cells[0]) for line, cells in zip(self.lines, faults, strict=True) if cells]


@dataclass(frozen=True)
class Summary:
    """`columns` leaves out the backends that are unavailable in every cell, unless all are."""

    results: Results
    labels: Labels
    backends: list[str]
    columns: list[str]
    blocks: list[CaseSummary]

    @classmethod
    def of(cls, results: Results) -> "Summary":
        labels = Labels(results)
        standings = {standing.timing.pair: standing for standing in results.standings()}
        best = {labels.case(timing): timing for timing in results.fastest_right()}
        all_rows = (*results.cells, *results.timings)
        backends = sorted(set(map(labels.backend, all_rows)), key=lambda name: (name != BASELINE, name))
        could_run = (x for x in all_rows if not (isinstance(x, Cell) and x.verdict is Verdict.UNAVAILABLE))
        never_available = set(backends) - set(map(labels.backend, could_run))
        blocks = []
        for case, rows in grouped(all_rows, labels.case).items():
            lines, right = [], []
            for pair, alike in grouped(rows, lambda row: row.pair).items():
                cells = {row.probe: row for row in alike if isinstance(row, Cell)}
                lines.append(
                    BackendSummary(
                        labels.backend(alike[0]),
                        alike[0],
                        cells,
                        results.basis(alike[0]),
                        standings.get(pair),
                    )
                )
                right += [lines[-1].backend] if results.objection(alike[0]) is None else []
            tried = {line.backend for line in lines if line.was_tried}
            tried |= {BASELINE} if any(line.standing for line in lines) else set()
            untried = [backend for backend in backends if backend not in tried | never_available]
            blocks.append(CaseSummary(case, lines, best.get(case), right, untried))
        columns = [backend for backend in backends if backend not in never_available] or backends
        return cls(results, labels, backends, columns, blocks)

    @property
    def headline(self) -> str:
        counts = Counter(kind(cell.verdict) for cell in self.results.cells)
        tally = ", ".join(f"{counts[key]:,} {words}" for key, words in _KINDS.items() if counts[key])
        return f"{counted(len(self.results.cells), 'cell')}{': ' if tally else ''}{tally}."

    @cached_property
    def probes(self) -> list[str]:
        return probes_of(self.results.cells)

    @property
    def machines(self) -> list[str]:
        rows = (*self.results.cells, *self.results.timings)
        found = [self.results.environment_of(row) for row in rows] or [self.results.environment]
        return list(dict.fromkeys(map(machine, found)))

    @property
    def silent_faults(self) -> list[Cell]:
        return [cell for cell in self.results.cells if cell.verdict.is_silent_fault]

    @property
    def loud_faults(self) -> list[Cell]:
        return [cell for cell in self.results.cells if cell.verdict.is_loud_fault]

    def pick(self, block: CaseSummary) -> str:
        if block.best:
            return self.labels.backend(block.best) + against_eager(block.best)
        return f"not timed; right: {', '.join(block.right)}" if block.right else "none is known to be right"


def speed(standing: Standing | None) -> str:
    if standing is None:
        return ""
    if standing.objection:
        return f"no win: {standing.objection}"
    return "baseline" if standing.timing.backend == BASELINE else speedup(standing.timing)
