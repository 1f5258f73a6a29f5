"""Symbolic sizes, in a form that outlives a trace, and the layouts of tensors."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import sympy
import torch
from torch import Tensor

from gradgauge.joint import internals

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Sizes = Mapping[str, int]
Order = tuple[int, ...] | None
"""Dimensions from the outermost in memory to the innermost; None for a contiguous tensor."""

_SCOPE = {"math": math, "torch": torch}
_source = cache(internals.python_source)


@lru_cache(maxsize=4096)
def _code(source: str) -> Any:
    return compile(source, "<sizes>", "eval")


def evaluate(source: str, sizes: Sizes) -> Any:
    return eval(_code(source), _SCOPE, sizes)


def all_of(conditions: Iterable[sympy.Basic]) -> str:
    """Source that `evaluate` finds true where every condition holds."""
    return " and ".join(dict.fromkeys(f"({_source(condition)})" for condition in conditions)) or "True"


@dataclass(frozen=True)
class Size:
    """A number that depends on the sizes of a call's inputs."""

    expr: sympy.Expr

    def __repr__(self) -> str:
        return _source(self.expr)

    def at(self, sizes: Sizes) -> Any:
        return evaluate(repr(self), sizes)


@dataclass
class Domain:
    """The sizes for which a trace holds. A derivative that is traced later may narrow them."""

    holds: str = "True"
    at_first: str = "True"


def frozen(number: Any) -> Any:
    """A `Size` for a symbolic number that is still unknown; anything else as it is."""
    if not isinstance(number, SYMBOLIC):
        return number
    expr = internals.expression(number)
    return Size(expr) if expr.free_symbols else internals.example_of(number)


def mapped(change: Callable[[Any], Any], argument: Any) -> Any:
    """An op's argument, with each leaf changed."""
    if isinstance(argument, list | tuple):
        return [mapped(change, part) for part in argument]
    if type(argument) is dict:
        return {name: mapped(change, part) for name, part in argument.items()}
    return change(argument)


def leaves(argument: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, argument)
    return found


def order_of(tensor: Tensor) -> Order:
    """The layout of a dense tensor. One with gaps or overlaps counts as contiguous."""
    shape, strides = (list(map(internals.example_of, part)) for part in (tensor.shape, tensor.stride()))
    long = [dim for dim, size in enumerate(shape) if size != 1]
    ranked = sorted(long, key=lambda dim: -strides[dim])
    if ranked == long or 0 in shape:
        return None
    places = iter(ranked)
    order = tuple(dim if size == 1 else next(places) for dim, size in enumerate(shape))
    dense = dense_strides(shape, order)
    return order if all(strides[dim] == dense[dim] for dim in long) else None


def dense_strides(shape: Sequence[Any], order: Order) -> list[Any]:
    strides, step = [1] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim], step = step, step * shape[dim]
    return strides


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=lambda place: order[place] % len(order))


def is_laid_out(tensor: Tensor, order: Order) -> bool:
    dense = (tensor if order is None else tensor.permute(order)).is_contiguous()
    return dense and not tensor.is_conj() and not tensor.is_neg()


def laid_out(tensor: Tensor, order: Order) -> Tensor:
    """A dense copy."""
    if order is None:
        return tensor.clone(memory_format=torch.contiguous_format)
    return laid_out(tensor.permute(order), None).permute(inverse(order))
