"""What a trace assumes of a call. `state.py` guards what all the traces of a function share."""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from torch import Tensor

from gradgauge.engines.symbols import Size, Sizes, evaluate
from gradgauge.joint.guards.ambient import AmbientGuard
from gradgauge.joint.guards.inputs import InputGuard
from gradgauge.joint.guards.tensors import TensorGuard
from gradgauge.joint.ir.lines import SourceLine, located
from gradgauge.joint.ir.prologue import DefinedSize, EagerPrologue
from gradgauge.joint.ir.sizes import ShapeGuard


class OtherBranch(Exception):
    """The data, or a changing number, takes Python down another path than the one traced."""

    def __init__(self, line: SourceLine | None = None, number: str = "") -> None:
        cause = f"{number} changed, and Python needs its value" if number else "the data took another way"
        super().__init__(cause + located(line))
        self.line, self.number = line, number


class NotFinite(OtherBranch):
    def __str__(self) -> str:
        return "a derivative that was rewritten is not finite"


@dataclass(frozen=True)
class Condition:
    """What an output must be. One that is `of_rewrite` says that the derivatives are finite."""

    output: int
    expected: Any
    line: SourceLine | None
    of_rewrite: bool = False


@dataclass(eq=False)
class Guards:
    """A call that fails one of the `inputs` runs in eager. One that fails another guard needs another trace.

    Attributes:
        names: Those of the `tensors`.
        holds_op_by_op: The sizes, 0 and 1 among them, for which the Python code took the same path.
        numbers: The user's name for each changing number. `number_guards` are what is assumed of them.
        conditions: What is assumed of the data. The graph computes them, so they are checked last.
        has_handler: Whether the code would catch an error of the graph's, so that eager must then run it.
        checks: Conditions that fail where Python's arithmetic would raise. No file holds them.
        writes_arrays: Whether the code writes to a NumPy array, if only to undo that again.
        fixed_at: Where the code first depended on a symbolic size of each tensor, by name.
    """

    tensors: Sequence[TensorGuard]
    names: Sequence[str]
    inputs: Sequence[InputGuard]
    shapes: ShapeGuard
    holds_op_by_op: str
    numbers: Mapping[str, str]
    number_guards: Mapping[str, SourceLine | None]
    conditions: Sequence[Condition]
    ambient: AmbientGuard | None = None
    fixed_at: Mapping[str, SourceLine] = field(default_factory=dict)
    has_handler: bool = False
    checks: Sequence[Condition] = ()
    writes_arrays: bool = False

    @property
    def is_rewritten(self) -> bool:
        return any(condition.of_rewrite for condition in self.conditions)

    @property
    def branches(self) -> list[Condition]:
        """The conditions that the function itself tests."""
        return [condition for condition in self.conditions if not condition.of_rewrite]

    def stale(self) -> str:
        """The name of an ambient value that has changed, or nothing."""
        return self.ambient.changed() if self.ambient else ""

    def sizes_of(self, given: Sequence[TensorGuard]) -> dict[str, Any] | None:
        """The value of each symbol in such tensors, or None if they differ in more than those."""
        sizes: dict[str, Any] = {}
        for mine, theirs in zip(self.tensors, given, strict=True):
            if mine != theirs:
                if mine.difference(theirs):
                    return None
                pairs = zip(mine.shape, theirs.shape, strict=True)
                sizes.update((repr(a), b) for a, b in pairs if type(a) is Size)
        return sizes

    def admits(self, sizes: Sizes, are_all: bool) -> bool:
        """Unless these `are_all` the symbols, `require_sizes` checks the rest once it is known."""
        holds = self.shapes.holds if are_all else _clauses_about(self.shapes.holds, frozenset(sizes))
        return min(sizes.values(), default=2) >= 2 and _is_true(holds, sizes)

    def require_sizes(
        self, sizes: Sizes, op_by_op: bool, steps: Sequence[EagerPrologue | DefinedSize]
    ) -> None:
        """`steps` are the prologue's, which added to the sizes."""
        if _is_true(self.holds_op_by_op if op_by_op else self.shapes.holds, sizes):
            return
        for source, line in self.number_guards.items():
            if not _is_true(source, sizes):
                raise OtherBranch(line, self._named(source))
        if defined := [step for step in steps if isinstance(step, DefinedSize)]:
            raise OtherBranch(defined[0].line, self._named(defined[0].source))
        raise OtherBranch(steps[0].line if steps else None)

    def require_conditions(self, outputs: Sequence[Tensor]) -> None:
        for condition in (*self.conditions, *self.checks):
            if outputs[condition.output].item() != condition.expected:
                raise NotFinite if condition.of_rewrite else OtherBranch(condition.line)

    def _named(self, source: str) -> str:
        names = [self.numbers[symbol] for symbol in re.findall(r"\bn\d+\b", source)]
        return " or ".join(dict.fromkeys(names))


def _is_true(source: str, sizes: Sizes) -> bool:
    try:
        return bool(evaluate(source, sizes))
    except (ArithmeticError, ValueError):  # eager raises there too, and the function may catch it
        return False


@lru_cache(maxsize=256)
def _clauses_about(holds: str, symbols: frozenset[str]) -> str:
    """The part of a conjunction that these symbols decide."""
    whole = ast.parse(holds, mode="eval").body
    clauses = whole.values if isinstance(whole, ast.BoolOp) and isinstance(whole.op, ast.And) else [whole]
    known = [
        clause
        for clause in clauses
        if {x.id for x in ast.walk(clause) if isinstance(x, ast.Name)} <= {*symbols, "math", "max", "min"}
    ]
    return " and ".join(f"({ast.unparse(clause)})" for clause in known) or "True"
