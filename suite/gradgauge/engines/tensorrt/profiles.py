"""Chooses the range of each symbolic size that an optimisation profile will cover.

A range is also a guard in the graph's shape environment, so a size outside it gets a new, wider build.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import GraphModule

from gradgauge.base import compat
from gradgauge.engines.segmented import BuildError, SizeRanges
from gradgauge.engines.segmented.nodes import is_size, is_sized, placeholders
from gradgauge.engines.symbols import Size, Sizes, all_of, evaluate, frozen

_SMALLEST = 2  # torch traces sizes of 0 and 1 apart
# TensorRT reserves memory for the largest sizes. Doubling keeps the rebuilds of a growing size few.
_HEADROOM = 2


def _symbols(graph: GraphModule) -> dict[str, Any]:
    sizes = (node.meta["val"] for node in placeholders(graph) if is_size(node))
    return {str(compat.symbol_of(size)): size for size in sizes}


def _upper_bound(size: Any, largest_size: int | None) -> int:
    return max(_HEADROOM * compat.example_of(size), largest_size or 0)


def bound_sizes(graph: GraphModule, largest_size: int | None) -> None:
    """Call it before lowering: a decomposition may need to know how large a size can be."""
    for size in _symbols(graph).values():
        bool(size <= _upper_bound(size, largest_size))  # adds the guard


def size_ranges(lowered: GraphModule, largest_size: int | None) -> SizeRanges | None:
    """The widest ranges at whose ends the graph is valid, which the builder checks. None for fixed sizes."""
    if not (symbols := _symbols(lowered)):
        return None
    mode = next(node.meta["val"].fake_mode for node in lowered.graph.nodes if is_sized(node.meta.get("val")))
    known = (fact for fact in compat.assumptions(mode) if set(map(str, fact.free_symbols)) <= symbols.keys())
    guards = all_of(known)
    usual = {name: compat.example_of(size) for name, size in symbols.items()}
    formulas = {name: frozen(size) for name, size in symbols.items()}

    def completed(sizes: Sizes) -> Sizes:
        """A symbol that is known to equal others moves with them."""
        return {name: size.at(sizes) if isinstance(size, Size) else size for name, size in formulas.items()}

    def furthest(candidates: Callable[[str], Iterable[int]]) -> Sizes:
        sizes: Sizes = usual
        for name in [*symbols] * 2:  # one size may have to wait for another to make room
            moved = (completed({**sizes, name: candidate}) for candidate in candidates(name))
            sizes = next((each for each in moved if evaluate(guards, each)), sizes)
        return sizes

    ranges = SizeRanges(
        furthest(lambda name: range(_SMALLEST, usual[name])),
        usual,
        furthest(lambda name: range(_upper_bound(symbols[name], largest_size), usual[name], -1)),
    )
    _guard(symbols.values(), ranges)
    return ranges


def guard_profile(segment: GraphModule, ranges: SizeRanges) -> None:
    """Keep every later call inside the profile. A size such as `a - b` is not largest where a and b are."""
    _guard((size for node in placeholders(segment) for size in node.meta["val"].shape), ranges)


def _guard(sizes: Iterable[Any], ranges: SizeRanges) -> None:
    for size in sizes:
        if isinstance(formula := frozen(size), Size):
            smallest, _, largest = map(formula.at, ranges)
            if not smallest <= size <= largest:  # adds the guards
                raise BuildError(f"the size {formula} does not grow with the sizes of the inputs")
