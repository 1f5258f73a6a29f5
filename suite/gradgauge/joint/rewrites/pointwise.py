"""The partial derivatives of a pointwise autograd node, of any order, from torch's own backward formulas."""

from collections.abc import Iterable
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects.graph import Edge
from gradgauge.joint.rewrites.rows import Unproven, edge_of, is_pointwise, op_of


def total(terms: Iterable[Tensor | None]) -> Tensor | None:
    """None stands for zero."""
    present = [term for term in terms if term is not None]
    return reduce(torch.add, present) if present else None


class Partials:
    def __init__(self, like: Tensor) -> None:
        self._one = like.new_ones(())
        self._ones: dict[int, Tensor] = {}
        self.of = cache(self._of)
        self._slopes, self._along = cache(self._slopes_of), cache(self._along_input)

    def product(self, *factors: Tensor | None) -> Tensor | None:
        present = [factor for factor in factors if factor is not None]
        if len(present) < len(factors):
            return None
        return reduce(torch.mul, [x for x in present if id(x) not in self._ones] or present[:1])

    def _ones_for(self, edge: Edge) -> Tensor:
        ones = self._one.expand(compat.shape_at(*edge))
        return self._ones.setdefault(id(ones), ones)

    def _slopes_of(self, node: Any) -> dict[Edge, Tensor | None]:
        """The Jacobian is diagonal, so a backward of ones gives it. `x * x` has one input twice."""
        if not is_pointwise(op_of(node)):
            raise Unproven(node.name())
        made = node(self._ones_for((node, 0)))
        pairs = list(zip(node.next_functions, made if isinstance(made, tuple) else [made], strict=True))
        return {edge: total(y for other, y in pairs if other == edge) for edge, _ in pairs if edge[0]}

    def _of(self, node: Any, inputs: tuple[Edge, ...]) -> Tensor | None:
        """The derivative in each of these inputs in turn, while the others are held."""
        if len(inputs) == 1:
            return self._slopes(node)[inputs[0]]
        lower = self.of(node, inputs[:-1])
        return (
            self._along(node, inputs[-1], edge_of(lower))
            if lower is not None and lower.requires_grad
            else None
        )

    def _along_input(self, node: Any, moved: Edge, edge: Edge) -> Tensor | None:
        """Forward mode through a backward formula, which reads only the node's inputs and result."""
        if edge in node.next_functions:
            return self._ones_for(edge) if edge == moved else None
        slopes = self._slopes(edge[0]).items()
        return total(self.product(slope, self._along(node, moved, source)) for source, slope in slopes)
