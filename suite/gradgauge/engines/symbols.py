"""Symbolic sizes, in a form that outlives a trace."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gradgauge.base.compat import example_of, expression, python_source

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Sizes = Mapping[str, int]
_SCOPE = {"math": math, "torch": torch}
_source = cache(python_source)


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


def frozen(number: Any) -> Any:
    """A `Size` for a symbolic number that is still unknown; anything else as it is."""
    if not isinstance(number, SYMBOLIC):
        return number
    expr = expression(number)
    return Size(expr) if expr.free_symbols else example_of(number)


def upper_bound(size: Any) -> int:
    """A fixed size itself, or the least power of two that a symbolic one is known not to exceed.

    A symbolic size that has no bound is fixed at its present value.
    """
    powers = (1 << exponent for exponent in range(32) if isinstance(frozen(size), Size))
    return next((power for power in powers if statically_known_true(size <= power)), None) or int(size)


def at(sizes: Sizes, number: Any) -> Any:
    """A `Size` as a number; anything else as it is."""
    return number.at(sizes) if isinstance(number, Size) else number
