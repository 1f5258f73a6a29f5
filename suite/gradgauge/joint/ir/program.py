"""A functional ATen graph as plain data: it can be hashed, pickled and run with no compiler."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, reduce
from typing import Any

import sympy
import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.compat import OpOverload
from gradgauge.engines.symbols import Size, Sizes, at, evaluate
from gradgauge.errors import UsageError
from gradgauge.joint.ir.lines import SourceLine, located
from gradgauge.joint.ir.sizes import Order, leaves, mapped

VIEW = "aten.view.default"
"""Stands for `reshape`: it copies where the strides allow no view."""


@cache
def find_op(name: str) -> OpOverload:
    try:
        return reduce(getattr, name.split("."), torch.ops)  # type: ignore[arg-type]
    except AttributeError:
        raise UsageError(f"The op {name} is not registered. Import the library that defines it.") from None


def kernel(name: str) -> Callable[..., Any]:
    return torch.reshape if name == VIEW else find_op(name)


@dataclass(frozen=True)
class Ref:
    """A tensor, by number."""

    number: int

    def __repr__(self) -> str:
        return f"%{self.number}"


@dataclass(frozen=True)
class Scalar:
    """A 0-d input that is made for each call from its sizes and changing numbers."""

    source: str
    dtype: torch.dtype

    def at(self, sizes: Sizes) -> Tensor:
        return torch.scalar_tensor(evaluate(self.source, sizes), dtype=self.dtype, device="cpu")


def constant_at(sizes: Sizes, constant: Tensor | Scalar) -> Tensor:
    return constant.at(sizes) if isinstance(constant, Scalar) else constant


@dataclass(frozen=True)
class Spec:
    """What an input looks like. It is dense."""

    shape: tuple[int | Size, ...]
    order: Order
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Instruction:
    """One op. `results` numbers its tensors, with None for a result that is absent. `shapes` are theirs."""

    op: str
    args: list[Any]
    kwargs: dict[str, Any]
    results: tuple[int | None, ...]
    draws: bool = False
    line: SourceLine | None = field(default=None, repr=False)
    shapes: tuple[Any, ...] = field(default=(), repr=False)

    @cached_property
    def reads(self) -> list[int]:
        return [leaf.number for leaf in leaves([self.args, self.kwargs]) if isinstance(leaf, Ref)]


@dataclass(frozen=True)
class Assert:
    """An output that is true unless eager would raise on the data."""

    output: int
    line: SourceLine | None = field(repr=False)


@dataclass(frozen=True)
class Program:
    """Inputs are numbered from zero, and results after them. `orders` lays out each output."""

    inputs: tuple[Spec, ...]
    steps: tuple[Instruction, ...]
    outputs: tuple[int, ...]
    orders: tuple[Order, ...]
    asserts: tuple[Assert, ...] = ()

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()

    @cached_property
    def symbols(self) -> list[sympy.Symbol]:
        parts = [[spec.shape for spec in self.inputs], [[step.args, step.kwargs] for step in self.steps]]
        found = {
            symbol for leaf in leaves(parts) if isinstance(leaf, Size) for symbol in leaf.expr.free_symbols
        }
        return sorted(found, key=str)

    @cached_property
    def draws(self) -> bool:
        return any(step.draws for step in self.steps)

    def require_asserts(self, outputs: Sequence[Tensor]) -> None:
        """On a GPU this is a device-side assert, as in eager, so the host does not wait."""
        for check in self.asserts:
            holds = outputs[check.output]
            try:
                compat.assert_on_device(holds.all() if holds.dim() else holds)
            except RuntimeError:
                cause = f"An index, a divisor or a probability is out of range{located(check.line)}."
                raise RuntimeError(cause) from None

    def run(
        self,
        inputs: Sequence[Tensor],
        sizes: Sizes,
        after: Callable[[Instruction, int, Tensor], Tensor] | None = None,
    ) -> list[Tensor]:
        """Run op by op. `after` may replace each result."""
        values = dict(enumerate(inputs))
        last_read = {number: step for step in self.steps for number in step.reads}
        kept = set(self.outputs)

        def real(leaf: Any) -> Any:
            if isinstance(leaf, Ref):
                return values[leaf.number]
            return at(sizes, leaf)

        for step in self.steps:
            made = kernel(step.op)(*mapped(real, step.args), **mapped(real, step.kwargs))
            for number, result in zip(step.results, leaves(made), strict=True):
                if number is not None and (number in last_read or number in kept):
                    values[number] = after(step, number, result) if after else result
            for number in step.reads:
                if last_read[number] is step and number not in kept:
                    values.pop(number, None)
        return [values[number] for number in self.outputs]
