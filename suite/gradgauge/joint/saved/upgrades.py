"""What a saved model needs under another release of torch than the one that traced it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import sympy

from gradgauge.base import compat
from gradgauge.engines.ops import aten_op
from gradgauge.joint.ir.program import Instruction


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
