"""Symbolic sizes in a TensorRT network: inputs with a profile, and layers that compute sizes from them.

Import this file only inside `stand_ins.torch_tensorrt()`.
"""

from collections.abc import Mapping, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
import sympy
import tensorrt

from gradgauge.engines.segmented import BuildError, SizeRanges
from gradgauge.engines.symbols import Size, at

_OPERATIONS = {"Add": "SUM", "Mul": "PROD", "FloorDiv": "FLOOR_DIV", "CleanDiv": "FLOOR_DIV"}
_OPERATIONS |= {"Max": "MAX", "Min": "MIN", "And": "AND", "Or": "OR"}
_OPERATIONS |= {"Equality": "EQUAL", "StrictLessThan": "LESS", "StrictGreaterThan": "GREATER"}
_OPPOSITES = ("Unequality", "LessThan", "GreaterThan", "Not")
VARYING = -1


def unknown_as_varying(shape: Sequence[Any]) -> tuple[int, ...]:
    return tuple(VARYING if isinstance(size, Size) else size for size in shape)


class SizeLayers:
    """Add every input of the graph before asking for a size.

    Attributes:
        carriers: Further inputs, for the symbols that no input has as a size. Each is a vector whose length
            is that symbol, and whose values are never read. A shape tensor would cost a copy from the GPU.
    """

    def __init__(self, builder: Any, network: Any, ranges: SizeRanges | None) -> None:
        self.profile: Any = builder.create_optimization_profile() if ranges else None
        self.carriers: dict[str, Size] = {}
        self._network, self._ranges = network, ranges
        self._dimensions: dict[Size, tuple[Any, int]] = {}
        self._weights: list[np.ndarray] = []  # the network reads their memory until it is built
        self._computed = cache(self._compute)

    def add_input(self, name: str, dtype: Any, shape: Sequence[Any]) -> Any:
        tensor = self._network.add_input(name, dtype, unknown_as_varying(shape))
        varying = {dim: size for dim, size in enumerate(shape) if isinstance(size, Size)}
        for dim, size in varying.items():
            tensor.set_dimension_name(dim, str(size))  # tells the builder which sizes are equal
            self._dimensions.setdefault(size, (tensor, dim))
        if varying:
            assert self._ranges is not None
            self.profile.set_shape(name, *([at(sizes, size) for size in shape] for sizes in self._ranges))
        return tensor

    def shape_of_input(self, tensor: Any) -> tuple[Any, ...]:
        """As the network reports it, with the formula for each named dimension."""
        named = {str(size): size for size in self._dimensions}
        return tuple(
            named[tensor.get_dimension_name(dim)] if size == VARYING else size
            for dim, size in enumerate(tensor.shape)
        )

    def profile_of(self, name: str) -> tuple[tuple[int, ...], ...]:
        return tuple(map(tuple, self.profile.get_shape(name)))

    def size(self, size: Size) -> Any:
        """As converters take a size: an int32 vector of one element."""
        return self._network.add_cast(self._computed(size.expr), tensorrt.int32).get_output(0)

    def shape(self, shape: Sequence[Any]) -> Any:
        parts = [
            self._computed(size.expr if isinstance(size, Size) else sympy.Integer(size)) for size in shape
        ]
        return self._network.add_concatenation(parts).get_output(0)

    def require(self, dimensions: Mapping[sympy.Symbol, tuple[int, int]], facts: Sequence[Any]) -> None:
        """Have the engine fail unless each fact holds. A profile bounds each size, but only on its own."""
        for symbol, (place, dim) in dimensions.items():
            self._dimensions[Size(symbol)] = self._network.get_input(place), dim
        for fact in facts:
            self._network.add_assertion(self._computed(fact), f"This engine needs {Size(fact)}")

    def _compute(self, expr: Any) -> Any:
        if expr.is_Integer:
            self._weights.append(np.array([int(expr)], dtype=np.int64))
            return self._network.add_constant((1,), self._weights[-1]).get_output(0)
        if expr.is_Symbol and Size(expr) not in self._dimensions:
            name = f"length_{expr}"
            self.carriers[name] = Size(expr)
            self.add_input(name, tensorrt.bool, [Size(expr)])
        if Size(expr) in self._dimensions:
            tensor, dim = self._dimensions[Size(expr)]
            whole = self._network.add_shape(tensor).get_output(0)
            return self._network.add_slice(whole, (dim,), (1,), (1,)).get_output(0)
        kind = type(expr).__name__
        if kind in _OPERATIONS:
            return self._combined(_OPERATIONS[kind], [self._computed(part) for part in expr.args])
        if kind in _OPPOSITES:
            opposite = self._computed(sympy.Not(expr))
            return self._network.add_unary(opposite, tensorrt.UnaryOperation.NOT).get_output(0)
        if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0:
            return self._combined("PROD", [self._computed(expr.args[0])] * int(expr.args[1]))
        if kind in ("Mod", "PythonMod"):
            number, divisor = map(self._computed, expr.args)
            times = self._combined("FLOOR_DIV", [number, divisor])
            return self._combined("SUB", [number, self._combined("PROD", [times, divisor])])
        raise BuildError(f"TensorRT cannot compute the size {Size(expr)}")

    def _combined(self, operation: str, operands: Sequence[Any]) -> Any:
        kind = getattr(tensorrt.ElementWiseOperation, operation)
        return reduce(lambda a, b: self._network.add_elementwise(a, b, kind).get_output(0), operands)
