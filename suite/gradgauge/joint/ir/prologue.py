"""Ops whose result has a size that depends on the data, such as a neighbour list.

PyTorch runs each, and what leads to it, before the graph. Its results are then inputs like any other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradgauge import compat
from gradgauge.engines.symbols import Size
from gradgauge.joint.ir.program import Program
from gradgauge.joint.ir.sizes import is_laid_out, laid_out


@dataclass(frozen=True)
class EagerPrologue:
    """`feed` gives each input as a place among the values so far, or as a constant."""

    program: Program
    feed: Sequence[int | Tensor]
    shapes: Sequence[tuple[int | Size, ...]]

    def compute(self, values: Sequence[Tensor], sizes: dict[str, int]) -> list[Tensor]:
        inputs = [values[source] if isinstance(source, int) else source for source in self.feed]
        with torch.no_grad(), compat.no_autocast():
            made = self.program.run(inputs, sizes)
            return [tensor if is_laid_out(tensor, None) else laid_out(tensor, None) for tensor in made]

    def extend(self, values: list[Tensor], sizes: dict[str, Any]) -> bool:
        """Add its results and their sizes. False if they have other sizes than those traced."""
        for tensor, shape in zip(self.compute(values, sizes), self.shapes, strict=True):
            values.append(tensor)
            for traced, size in zip(shape, tensor.shape, strict=True):
                if isinstance(traced, Size) and size > 1:
                    sizes[repr(traced)] = size
                elif traced != size:
                    return False
        return True
