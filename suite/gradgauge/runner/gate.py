"""Which results fail a check."""

from collections.abc import Callable, Collection

from gradgauge.probes import EAGER_PROBES
from gradgauge.results import Cell, Results, Verdict
from gradgauge.results.rows import BASELINE


def _sentence(cell: Cell) -> str:
    return f"{cell.backend}, {cell.probe}: {cell.verdict}. {cell.detail}"


def failing_cells(results: Results, named: Collection[str] | None) -> list[Cell]:
    """A backend that the user named is held to more than a default one."""
    silent = [cell for cell in results.cells if cell.verdict.is_silent_fault]
    return silent + [cell for cell in results.cells if cell.backend in (named or ()) and _has_refused(cell)]


def failures(
    results: Results, named: Collection[str] | None, is_accepted: Callable[[Cell], object] | None = None
) -> list[str]:
    """Why a check fails, if it does."""
    found = [
        _sentence(cell) for cell in failing_cells(results, named) if not (is_accepted and is_accepted(cell))
    ]
    if named is None and not any(cell.backend != BASELINE and _has_answered(cell) for cell in results.cells):
        is_for_eager = all(cell.probe in EAGER_PROBES for cell in results.cells)
        if not is_for_eager:
            found.append("No backend but eager could be judged.")
        elif not any(map(_has_answered, results.cells)):
            found.append("Eager could not be judged.")
    for backend in dict.fromkeys(named or ()):
        cells = [cell for cell in results.cells if cell.backend == backend]
        if not any(_has_refused(cell) or _has_answered(cell) for cell in cells):
            found.append(f"{backend} has no judged cell. {cells[0].detail if cells else ''}".strip())
    return found


def _has_refused(cell: Cell) -> bool:
    return cell.verdict.is_loud_fault or cell.verdict in (Verdict.UNAVAILABLE, Verdict.NOT_COMPILED)


def _has_answered(cell: Cell) -> bool:
    return cell.verdict is Verdict.OK or cell.verdict.is_silent_fault
