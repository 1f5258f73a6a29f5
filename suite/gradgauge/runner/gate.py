"""Which results fail a check."""

from collections.abc import Callable, Collection, Sequence

from gradgauge.probes import EAGER_PROBES
from gradgauge.results import Cell, Results, Verdict
from gradgauge.results.rows import BASELINE, NAN
from gradgauge.runner.outcome import CellFault


def failing_cells(results: Results, named: Collection[str] | None) -> list[Cell]:
    """The silent faults first."""
    failing = [cell for cell in results.cells if _fails(cell.verdict, cell.backend, named)]
    return sorted(failing, key=lambda cell: not cell.verdict.is_silent_fault)


def _fails(verdict: Verdict, backend: str, named: Collection[str] | None) -> bool:
    """A backend that the user named is held to more than a default one."""
    return verdict.is_silent_fault or (backend in (named or ()) and _is_refusal(verdict))


def failures(
    results: Results,
    named: Collection[str] | None,
    faults_of: Callable[[Cell], Sequence[CellFault]] | None = None,
) -> list[str]:
    """Why a check fails, if it does. `faults_of` gives those that are not accepted, the gravest first."""
    found = list(dict.fromkeys(cell.evidence[NAN] for cell in results.cells if NAN in cell.evidence))
    for cell in failing_cells(results, named):
        for fault in faults_of(cell)[:1] if faults_of else [CellFault(cell.verdict, cell.detail)]:
            if _fails(fault.verdict, cell.backend, named):
                found.append(f"{cell.backend}, {cell.probe}: {fault.verdict}. {fault.sentence}")
    if named is None and not any(cell.backend != BASELINE and _has_answered(cell) for cell in results.cells):
        is_for_eager = all(cell.probe in EAGER_PROBES for cell in results.cells)
        if not is_for_eager:
            found.append("No backend but eager could be judged.")
        elif not any(map(_has_answered, results.cells)):
            found.append("Eager could not be judged.")
    for backend in dict.fromkeys(named or ()):
        cells = [cell for cell in results.cells if cell.backend == backend]
        if not any(_is_refusal(cell.verdict) or _has_answered(cell) for cell in cells):
            found.append(f"{backend} has no judged cell. {cells[0].detail if cells else ''}".strip())
    return found


def _is_refusal(verdict: Verdict) -> bool:
    return verdict.is_loud_fault or verdict in (Verdict.UNAVAILABLE, Verdict.NOT_COMPILED)


def _has_answered(cell: Cell) -> bool:
    return cell.verdict is Verdict.OK or cell.verdict.is_silent_fault
