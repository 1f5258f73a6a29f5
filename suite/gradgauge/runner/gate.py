"""Which results fail a check."""

from collections.abc import Collection

from gradgauge.results import Cell, Results, Verdict
from gradgauge.results.rows import BASELINE

DEFAULT_BACKENDS = (BASELINE, "aot_eager", "inductor", "joint_inductor")


def _sentence(cell: Cell) -> str:
    return f"{cell.backend}, {cell.probe}: {cell.verdict}. {cell.detail}"


def failures(results: Results, named: Collection[str] | None) -> list[str]:
    """Why a check fails, if it does. A backend that the user named is held to more than a default one."""
    found = [_sentence(cell) for cell in results.cells if cell.verdict.is_silent_fault]
    if named is None:
        if not any(cell.backend != BASELINE and _has_answered(cell) for cell in results.cells):
            found.append("No backend but eager could be judged.")
        return found
    for backend in dict.fromkeys(named):
        cells = [cell for cell in results.cells if cell.backend == backend]
        refusals = [
            cell
            for cell in cells
            if cell.verdict.is_loud_fault or cell.verdict in (Verdict.UNAVAILABLE, Verdict.NOT_COMPILED)
        ]
        found += map(_sentence, refusals)
        if not refusals and not any(map(_has_answered, cells)):
            found.append(f"{backend} has no judged cell. {cells[0].detail if cells else ''}".strip())
    return found


def _has_answered(cell: Cell) -> bool:
    return cell.verdict is Verdict.OK or cell.verdict.is_silent_fault
