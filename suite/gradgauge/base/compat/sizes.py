"""Symbolic sizes, and what is assumed about them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch

from gradgauge.base.compat.names import private

_ConstantSource = private("torch._dynamo.source.ConstantSource")
_DYNAMIC = private("torch.fx.experimental.symbolic_shapes.DimDynamic.DYNAMIC")
_interpret = private("torch.utils._sympy.interp.sympy_interp")
_Printer = private("torch.utils._sympy.printers.PythonPrinter")
_Analysis: Any = private("torch.utils._sympy.reference.PythonReferenceAnalysis")


def new_size(mode: Any, name: str, example: int) -> torch.SymInt:
    source = _ConstantSource(name)
    symbol = mode.shape_env.create_symbol(example, source, _DYNAMIC)
    return mode.shape_env.create_symintnode(symbol, hint=example, source=source)


def expression(size: Any) -> sympy.Expr:
    return size.node.expr


def symbol_of(size: Any) -> sympy.Symbol:
    """The symbol that it was made with, whatever has been learnt about it since."""
    return size.node._expr


def example_of(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def assumptions(mode: Any) -> list[sympy.Basic]:
    """Everything that has been assumed about symbolic sizes so far."""
    env = mode.shape_env
    found = [guard.expr for guard in env.guards]
    found += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
    found += [sympy.Eq(symbol, value, evaluate=False) for symbol, value in env.replacements.items()]
    for symbol, bounds in env.var_to_range.items():
        for relation, bound in ((sympy.Ge, bounds.lower), (sympy.Le, bounds.upper)):
            if isinstance(bound, sympy.Integer):
                found.append(relation(symbol, bound, evaluate=False))
    return found


@contextmanager
def noting_size_guards(mode: Any, note: Callable[[sympy.Basic], None]) -> Iterator[None]:
    """Call `note` with each guard on symbolic sizes, at the moment when it is added."""

    class Guards(list[Any]):
        def append(self, guard: Any) -> None:
            note(guard.expr)
            super().append(guard)

    mode.shape_env.guards = Guards(mode.shape_env.guards)
    try:
        yield
    finally:
        mode.shape_env.guards = list(mode.shape_env.guards)


class _Arithmetic(_Analysis):
    @staticmethod
    def int_truediv(a: Any, b: Any) -> Any:
        return a / b


def compute(expr: sympy.Basic, values: dict[sympy.Symbol, Any]) -> Any:
    """Evaluate an expression on symbolic sizes or fx proxies."""
    return _interpret(_Arithmetic, values, expr)


def python_source(expr: sympy.Basic) -> str:
    return _Printer().doprint(expr)
