"""What a saved model needs under another release, of torch or of gradgauge, than the one that traced it."""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import sympy

from gradgauge.base import compat
from gradgauge.engines.ops import aten_op
from gradgauge.joint.epilogue.actions import GuardBackward
from gradgauge.joint.epilogue.plan import in_order, module_hooks
from gradgauge.joint.guards import Guards
from gradgauge.joint.guards.inputs import Independent, InputGuard, NoOverlap, NotAView, WholeMemory
from gradgauge.joint.ir.program import Instruction
from gradgauge.joint.trace import Prologue, Trace


def _cholesky(step: Instruction) -> Instruction:
    matrix, upper = (*step.args, step.kwargs.get("upper", False))[:2]
    return replace(
        step,
        op="aten.linalg_cholesky_ex.default",
        args=[matrix],
        kwargs={"upper": upper, "check_errors": True},
        results=(*step.results, None),
        shapes=(*step.shapes, None),
    )


# For each op that a release has removed, the same step in ops that remain.
_SUCCESSORS: dict[str, Callable[[Instruction], Instruction]] = {"aten.cholesky.default": _cholesky}


def current_op(step: Instruction) -> Instruction:
    is_gone = step.op in _SUCCESSORS and aten_op(step.op.removeprefix("aten.")) is None
    return _SUCCESSORS[step.op](step) if is_gone else step


def current_options(engine: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Without the settings that Inductor no longer has."""
    if engine != "inductor":
        return options
    known = compat.private("torch._inductor.config").get_config_copy()
    return {name: value for name, value in options.items() if name in known}


def size_function(library: str, name: str) -> Any:
    """torch has its own `Mod`, `Max` and others, which differ from SymPy's."""
    return getattr(compat.private("torch.utils._sympy.functions") if library == "torch" else sympy, name)


def flat_trace(**fields: Any) -> Trace:
    """A hooked module among its `edits` is a place in `module_hooks`."""
    old = SimpleNamespace(**{"saved_results": (), "backward_reads": None, **fields})
    inputs: list[InputGuard] = [NoOverlap([write.input for write in old.writes])] if old.writes else []
    inputs += [*map(NotAView, old.hooked_then_written), *map(WholeMemory, old.addressed)]
    inputs += [Independent(old.differentiated, old.reaching)] if old.differentiated else []
    sizes = old.shape_guard, old.holds_op_by_op, old.numbers, old.number_guards
    ranked = [(rank, module_hooks(old.effects)[x] if type(x) is int else x) for rank, x in old.edits]
    backward = (
        GuardBackward((), old.saved_results) if old.saved_results or old.backward_reads is not None else None
    )
    return Trace(
        Guards(old.guards, old.names, inputs, *sizes, old.conditions),
        Prologue(old.thawed, old.preserved, old.prologues),
        old.function,
        tuple(in_order(old.writes, old.function.stages, ranked, old.frozen, old.effects, backward)),
    )
