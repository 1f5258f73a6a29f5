"""The inputs that a file is judged on: at its smallest sizes, at some in between, and at large ones."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import sympy
import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.case import Case, Inputs
from gradgauge.case.prepared import prepare
from gradgauge.deploying.exporting.graph import ExportedGraph, sizes_of
from gradgauge.deploying.exporting.sizes import ServedSizes
from gradgauge.engines.symbols import Size, at, evaluate, frozen
from gradgauge.probes import reshape
from gradgauge.probes.context import GIVEN, ProbeContext
from gradgauge.probes.inputs import shrunk
from gradgauge.steps.derivatives import Forward
from gradgauge.steps.standalone import seeded

Tensors = tuple[Tensor, ...]
Shapes = tuple[tuple[int, ...], ...]

# Runtimes take other kernels, and start their threads, only on thousands of rows.
_LARGE_SIZE = 2**14
_MOST_ELEMENTS = 2**26  # in all the tensors that one call makes
_SMALL_SIZES = range(2, 6)
_MOST_ONES = 3  # every combination of them is tried


def shapes_of(tensors: Sequence[Tensor]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


class Trials:
    """Make it after the graph is lowered, which may tie sizes to each other or fix them."""

    def __init__(self, exported: ExportedGraph) -> None:
        self.case = Case(exported.function, tuple(exported.example))
        self._exported = exported
        self._context = ProbeContext(prepare(self.case), warmup=0)
        symbols = exported.lowered.symbols
        self._formulas = {name: frozen(size) for name, size in symbols.items()}
        self._free = {
            str(compat.symbol_of(size)): compat.example_of(size)
            for size in symbols.values()
            if frozen(size) == Size(compat.symbol_of(size))
        }
        self._tried: dict[Shapes, Tensors | None] = {}
        self._ones: list[Tensors] = []
        self._is_finite = self._in_eager(tuple(exported.example)) is True
        (series,) = reshape.series(self._context)
        self._invented = [call.inputs.args for call in series.calls if call.inputs]

    def within(self, sizes: ServedSizes) -> list[Tensors]:
        """At other sizes than the example's. The largest come last, and so are run twice."""
        fixed = [x for x in self._invented if self._shapes_like(x) == shapes_of(x)]
        small = (self._at(dict.fromkeys(self._free, size), sizes) for size in _SMALL_SIZES)
        smallest = next(filter(None, small), None)
        found = (x for x in (*self._ones, smallest, *fixed, self._large(sizes)) if x)
        admitted = {shapes_of(x): x for x in found if sizes.admits(shapes_of(x))}
        admitted.pop(shapes_of(self._exported.example), None)
        return list(admitted.values())

    def down_to_one(self, sizes: ServedSizes) -> ServedSizes:
        """With a size of 1 allowed wherever Python takes the traced path there, and it can be tried."""
        accepted: list[str] = []
        for name in list(self._free)[:_MOST_ONES]:
            wider = sizes.down_to_one(self._ones_among(sizes, [*accepted, name]))
            changes = [dict.fromkeys((name, *others), 1) for others in _subsets(accepted)]
            tried = [self._at(each, wider) if self._takes_traced_path(each) else None for each in changes]
            if all(tried):
                accepted.append(name)
                self._ones += filter(None, tried)
        return sizes.down_to_one(self._ones_among(sizes, accepted))

    def takes_common_sizes(self, sizes: ServedSizes) -> bool:
        """Whether the symbolic sizes may shrink and grow together."""
        changes = (lambda size: size // 2 + 1, lambda size: size + 1, lambda size: 64 * size)
        shapes = (
            self._shapes({name: change(size) for name, size in self._free.items()}) for change in changes
        )
        return all(isinstance(x, Size) for x in self._formulas.values()) and all(map(sizes.admits, shapes))

    def _ones_among(self, sizes: ServedSizes, names: Sequence[str]) -> list[sympy.Symbol]:
        shapes = self._shapes(dict.fromkeys(names, 1))
        return [symbol for symbol, (place, dim) in sizes.dimensions.items() if shapes[place][dim] == 1]

    def _takes_traced_path(self, change: Mapping[str, int]) -> bool:
        """A symbolic size counts as at least 2, so no guard records a test such as `len(x) > 1`."""
        points = (change, {**dict.fromkeys(self._free, 2), **change})
        answers = [evaluate(self._exported.comparisons, self._sizes(point)) for point in points]
        # Small sizes may fail a guard of their own, which the file checks.
        at_two = evaluate(self._exported.comparisons, self._sizes(dict.fromkeys(self._free, 2)))
        return answers[0] and (answers[1] or not at_two)

    def _sizes(self, change: Mapping[str, int]) -> dict[str, int]:
        return {name: at({**self._free, **change}, formula) for name, formula in self._formulas.items()}

    def _shapes(self, change: Mapping[str, int]) -> Shapes:
        return self._shapes_at(self._sizes(change))

    def _shapes_like(self, tensors: Tensors) -> Shapes:
        return self._shapes_at(sizes_of(self._exported.shapes, tensors))

    def _shapes_at(self, sizes: Mapping[str, int]) -> Shapes:
        return tuple(tuple(at(sizes, size) for size in shape) for shape in self._exported.shapes)

    def _large(self, sizes: ServedSizes) -> Tensors | None:
        made = [
            x
            for node in self._exported.lowered.graph.graph.nodes
            for x in compat.leaves(node.meta.get("val"))
        ]
        counts = [frozen(math.prod(x.shape)) for x in made if isinstance(x, Tensor)]
        factor = max(2, -(-_LARGE_SIZE // max(self._free.values(), default=_LARGE_SIZE)))
        while factor > 1:
            change = {name: factor * size for name, size in self._free.items()}
            fits = sum(at(change, count) for count in counts if isinstance(count, Size)) <= _MOST_ELEMENTS
            if fits and (tensors := self._at(change, sizes)):
                return tensors
            factor //= 2
        return None

    def _at(self, change: Mapping[str, int], sizes: ServedSizes) -> Tensors | None:
        """The example at these sizes, if the file takes them and eager gives a usable answer."""
        if not sizes.admits(shapes := self._shapes(change)):
            return None
        if shapes not in self._tried:
            self._tried[shapes] = next(filter(self._is_usable, self._resized(shapes)), None)
        return self._tried[shapes]

    def _resized(self, shapes: Shapes) -> Iterator[Tensors]:
        generator, tensors = seeded("size", math.prod(map(sum, shapes))), []
        for tensor, shape in zip(self._exported.example, shapes, strict=True):
            changed = [dim for dim, size in enumerate(shape) if size != tensor.shape[dim]]
            for dim in changed:
                places = torch.arange(shape[dim], device=tensor.device) % tensor.shape[dim]
                tensor = tensor.index_select(dim, places)
            tensors.append(shrunk(tensor, generator) if changed else tensor)
        yield tuple(tensors)
        # An index may now point past the rows that are left.
        fewest = min(sizes_of(self._exported.shapes, tensors).values(), default=1)
        yield tuple(x % fewest if x.dtype in (torch.int32, torch.int64) else x for x in tensors)

    def _is_usable(self, tensors: Tensors) -> bool:
        is_finite = self._in_eager(tensors)
        return is_finite is not None and (is_finite or not self._is_finite)

    def _in_eager(self, tensors: Tensors) -> bool | None:
        """Whether eager's results are finite. None if it raises."""
        seen = self._context.try_eager(replace(GIVEN, steps=(Forward(),), inputs=Inputs(tensors, {})))
        results = (value for value in seen.values.values() if isinstance(value, Tensor))
        return None if seen.error else all(bool(result.isfinite().all()) for result in results)


def _subsets(names: Sequence[str]) -> Iterator[tuple[str, ...]]:
    return (subset for count in range(len(names) + 1) for subset in combinations(names, count))
