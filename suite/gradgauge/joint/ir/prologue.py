"""Ops whose result has a size that depends on the data, such as a neighbour list, and integers read from it.

PyTorch runs each, and what leads to it, before the graph. Its results are then inputs like any other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.engines.symbols import Size, evaluate
from gradgauge.joint.ir.lines import SourceLine
from gradgauge.joint.ir.program import Program, Scalar, constant_at
from gradgauge.joint.ir.sizes import with_layout

INTEGER_OFFSET = 2
"""A symbol is at least 2, so an integer from the data is its symbol less this."""


@dataclass(frozen=True)
class DefinedSize:
    """A symbol that stands for an integer which Python computes from the changing numbers."""

    symbol: str
    source: str
    line: SourceLine | None

    def extend(self, values: list[Tensor], sizes: dict[str, Any], smallest: int) -> bool:
        sizes[self.symbol] = int(evaluate(self.source, sizes)) + INTEGER_OFFSET
        return sizes[self.symbol] >= INTEGER_OFFSET


@dataclass(frozen=True)
class EagerPrologue:
    """`feed` gives each input as a place among the values so far, or as a constant.

    If there is a `symbol`, the one result is an integer that it stands for.
    """

    program: Program
    feed: Sequence[int | Tensor | Scalar]
    shapes: Sequence[tuple[int | Size, ...]]
    symbol: str | None = None
    line: SourceLine | None = None

    def compute(self, values: Sequence[Tensor], sizes: dict[str, int]) -> list[Tensor]:
        inputs = [values[x] if isinstance(x, int) else constant_at(sizes, x) for x in self.feed]
        with torch.no_grad(), compat.no_autocast():
            made = self.program.run(inputs, sizes)
            return [with_layout(tensor, None) for tensor in made]

    def extend(self, values: list[Tensor], sizes: dict[str, Any], smallest: int) -> bool:
        """Add its results and their sizes. False if they have other sizes than those traced."""
        if self.symbol:
            sizes[self.symbol] = int(self.compute(values, sizes)[0]) + INTEGER_OFFSET
            return sizes[self.symbol] >= INTEGER_OFFSET
        for tensor, shape in zip(self.compute(values, sizes), self.shapes, strict=True):
            values.append(tensor)
            for traced, size in zip(shape, tensor.shape, strict=True):
                if isinstance(traced, Size) and size >= smallest:
                    sizes[repr(traced)] = size
                elif traced != size:
                    return False
        return True
