"""The sizes for which a file is right, as conditions on the dimensions of its inputs."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import sympy

from gradgauge.engines.symbols import all_of

Dimension = tuple[int, int]
"""The number of an input, and of one of its dimensions."""

_SMALLEST = 2  # torch traces sizes of 0 and 1 apart
_FOLDED = {"Add": "Add", "Mul": "Mul", "Min": "Min", "Max": "Max", "And": "And", "Or": "Or"}
_DIRECT = {
    "Equality": "Equal",
    "StrictLessThan": "Less",
    "LessThan": "LessOrEqual",
    "StrictGreaterThan": "Greater",
    "GreaterThan": "GreaterOrEqual",
    "Not": "Not",
    "Abs": "Abs",
    "OpaqueUnaryFn_sqrt": "Sqrt",
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), "Pow"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "Div"),
    **dict.fromkeys(("floor", "FloorToInt"), "Floor"),
    **dict.fromkeys(("ceiling", "CeilToInt"), "Ceil"),
}


@dataclass(frozen=True)
class ServedSizes:
    """Each symbol of `facts` is one of `dimensions`, and is named as Python would reach it."""

    dimensions: Mapping[sympy.Symbol, Dimension]
    example: Mapping[sympy.Symbol, int]
    facts: tuple[sympy.Basic, ...] = ()

    @classmethod
    def of(cls, names: Sequence[str], example: Mapping[Dimension, int]) -> "ServedSizes":
        symbols = {
            sympy.Symbol(f"{names[place]}.shape[{dim}]", integer=True, nonnegative=True): (place, dim)
            for place, dim in example
        }
        return cls(symbols, {symbol: example[dimension] for symbol, dimension in symbols.items()})

    def __str__(self) -> str:
        return all_of(self.facts)

    def __and__(self, other: "ServedSizes") -> "ServedSizes":
        facts = tuple(dict.fromkeys((*self.facts, *other.facts)))
        return ServedSizes({**self.dimensions, **other.dimensions}, {**self.example, **other.example}, facts)

    @staticmethod
    def spelt(fact: sympy.Basic) -> str:
        return all_of([fact])[1:-1]

    def narrowed(self, formulas: Mapping[Dimension, Any], facts: Iterable[sympy.Basic]) -> "ServedSizes":
        """With what a shape environment has assumed. `formulas` are the dimensions in its own symbols."""
        theirs = {ours: sympy.sympify(formulas[dimension]) for ours, dimension in self.dimensions.items()}
        renamed = {formula: ours for ours, formula in reversed(theirs.items()) if formula.is_Symbol}
        ties = (sympy.Eq(ours, formula.xreplace(renamed)) for ours, formula in theirs.items())
        found = [*self.facts, *ties, *(fact.xreplace(renamed) for fact in facts)]
        known = (fact for fact in found if fact.free_symbols and fact.free_symbols <= self.dimensions.keys())
        return replace(self, facts=tuple(dict.fromkeys(x for fact in known for x in self._checkable(fact))))

    def down_to_one(self, symbols: Collection[sympy.Symbol]) -> "ServedSizes":
        lowered = {sympy.Ge(symbol, _SMALLEST): sympy.Ge(symbol, 1) for symbol in symbols}
        return replace(self, facts=tuple(lowered.get(fact, fact) for fact in self.facts))

    def admits(self, shapes: Sequence[Sequence[int]]) -> bool:
        sizes = {
            symbol: sympy.Integer(shapes[place][dim]) for symbol, (place, dim) in self.dimensions.items()
        }
        try:
            return all(fact.xreplace(sizes) for fact in self.facts)
        except ZeroDivisionError:
            return False

    def _checkable(self, fact: sympy.Basic) -> list[sympy.Basic]:
        """Where a file could not compute a condition, it takes only the sizes that are known to meet it."""
        try:
            computed(fact, lambda _: None, lambda *_: None)
        except NotImplementedError:
            return [sympy.Eq(symbol, self.example[symbol]) for symbol in sorted(fact.free_symbols, key=str)]
        return [fact]


def computed(expr: Any, leaf: Callable[[Any], Any], apply: Callable[..., Any]) -> Any:
    """Write a condition with ONNX's ops, on doubles: they hold any size, and dividing by 0 is no crash.

    `leaf` is given each symbol and number, and `apply` an op's name and operands.
    """
    if expr.is_Symbol or expr.is_Number:
        return leaf(expr if expr.is_Symbol else float(expr))
    kind, parts = type(expr).__name__, [computed(part, leaf, apply) for part in expr.args]
    if kind in _FOLDED:
        return reduce(lambda left, right: apply(_FOLDED[kind], left, right), parts)
    if kind in _DIRECT:
        return apply(_DIRECT[kind], *parts)
    if kind in ("ToFloat", "Identity"):
        return parts[0]
    if kind == "Unequality":
        return apply("Not", apply("Equal", *parts))
    if kind in ("TruncToInt", "TruncToFloat"):
        above, below = (apply(side, parts[0], leaf(0.0)) for side in ("Max", "Min"))
        return apply("Add", apply("Floor", above), apply("Ceil", below))
    if kind in ("FloorDiv", "CleanDiv", "Mod", "PythonMod"):
        times = apply("Floor", apply("Div", *parts))
        return apply("Sub", parts[0], apply("Mul", times, parts[1])) if kind.endswith("Mod") else times
    raise NotImplementedError(kind)
