"""Taylor mode on an autograd graph whose rows are independent."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from sympy.utilities.iterables import multiset_partitions
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradgauge.base import compat
from gradgauge.base.objects.graph import Edge
from gradgauge.joint.rewrites.pointwise import Partials, total
from gradgauge.joint.rewrites.rows import RowRule


class Direction(NamedTuple):
    """Columns of a tensor that is differentiated in, which has its number. Several make a batch."""

    coordinate: int
    columns: tuple[int, ...]


Index = tuple[Direction, ...]
"""The directions of one derivative, sorted."""


@dataclass(frozen=True, eq=False)
class Root:
    """What a call of `autograd.grad` differentiates: the sum over each row at `edge`, times `seed`."""

    edge: Edge
    output: Tensor
    seed: Tensor | None


def _row_sums(tensor: Tensor) -> Tensor:
    return tensor.sum(list(range(2, tensor.dim()))) if tensor.dim() > 2 else tensor


class Taylor:
    """Derivatives of any order, with one matrix product for each tangent.

    `known` gives the tangent at an edge that is itself a derivative, and NotImplemented at any other.
    `dropped` has the tangents of which a part was left out, where reverse mode multiplies by zero.
    """

    def __init__(
        self,
        coordinates: Sequence[tuple[Edge, Tensor]],
        rule: Callable[[Edge], RowRule],
        moves: Callable[[Edge, int], bool],
        known: Callable[[Edge, Index], Tensor | None],
    ) -> None:
        self._coordinates, self._rule, self._moves, self._known = coordinates, rule, moves, known
        self._partials = Partials(coordinates[0][1])
        self.dropped: list[Tensor] = []
        self.tangent, self.cotangents = cache(self._tangent), cache(self._cotangents)

    def forward(self, root: Root, index: Index) -> Tensor | None:
        """A row for each direction of the batch, and a column for each row of the root."""
        tangent = self._partials.product(
            self.tangent(root.edge, index), *[root.seed] * (root.seed is not None)
        )
        return tangent if tangent is None else _row_sums(tangent)

    def with_reverse_sweep(self, root: Root, index: Index) -> Tensor | None:
        """The same, of order two or more, without any tangent of that order.

        Such a tangent is linear in the curvature that each pointwise node adds, and the cotangents of the
        first derivative already say how much of each reaches the root.
        """
        terms = (
            self._curvature(edge, index, cotangent)
            for edge, cotangent in self.cotangents(root).items()
            if self._rule(edge).places and not self._rule(edge).push
        )
        return total(_row_sums(term) for term in terms if term is not None)

    def _cotangents(self, root: Root) -> dict[Edge, Tensor]:
        edges = list(dict.fromkeys(self._under(root.edge)))
        targets: list[GradientEdge] = [GradientEdge(*edge) for edge in edges]
        found = torch.autograd.grad([root.output], targets, root.seed, create_graph=True, allow_unused=True)
        return {
            edge: cotangent for edge, cotangent in zip(edges, found, strict=True) if cotangent is not None
        }

    def _under(self, start: Edge) -> Iterator[Edge]:
        waiting, seen = [start], {start}
        while waiting:
            yield (edge := waiting.pop())
            sources = [edge[0].next_functions[place] for place in self._rule(edge).places]
            waiting += [source for source in dict.fromkeys(sources) if source not in seen]
            seen.update(sources)

    def _tangent(self, edge: Edge, index: Index) -> Tensor | None:
        if not all(self._moves(edge, direction.coordinate) for direction in index):
            return None
        if (made := self._known(edge, index)) is not NotImplemented:
            return made
        own, like = self._coordinates[index[0].coordinate]
        if edge == own and len(index) == 1:
            width = like.shape[1] if like.dim() == 2 else 1
            rows = torch.tensor(index[0].columns, device=like.device)[:, None]
            return (
                (rows == torch.arange(width, device=like.device)).to(like.dtype).view(-1, 1, *like.shape[1:])
            )
        rule = self._rule(edge)
        sources = [edge[0].next_functions[place] for place in rule.places]
        tangents = [self.tangent(source, index) for source in sources]
        if rule.push:
            present = [tangent for tangent in tangents if tangent is not None]
            self.dropped += present * rule.drops
            made = rule.push(*tangents) if present else None
        else:
            linear = (
                tangent
                if tangent is None
                else self._partials.product(self._partials.of(edge[0], (x,)), tangent)
                for x, tangent in dict(zip(sources, tangents, strict=True)).items()
            )
            made = total([*linear, self._curvature(edge, index)])
        return made if made is None else made.expand(*made.shape[:2], *compat.shape_at(*edge)[1:])

    def _curvature(self, edge: Edge, index: Index, *weights: Tensor) -> Tensor | None:
        """The terms of Faà di Bruno's formula that have a second or higher derivative of the node."""
        node = edge[0]
        sources = list(dict.fromkeys(node.next_functions[place] for place in self._rule(edge).places))
        terms = Counter[tuple[tuple[int, Index], ...]]()
        for blocks in (x for x in multiset_partitions(len(index)) if len(x) > 1):
            parts = [tuple(index[n] for n in block) for block in blocks]
            for places in product(range(len(sources)), repeat=len(parts)):
                terms[tuple(sorted(zip(places, parts, strict=True)))] += 1
        by_partial: dict[tuple[Edge, ...], list[Tensor]] = {}
        for term, count in terms.items():
            inputs = tuple(sources[place] for place, _ in term)
            if all(self._moves(sources[n], x.coordinate) for n, part in term for x in part) and (
                self._partials.of(node, inputs) is not None
            ):
                factor = self._partials.product(*(self.tangent(sources[n], part) for n, part in term))
                if factor is not None:
                    by_partial.setdefault(inputs, []).append(factor * count if count > 1 else factor)
        return total(
            self._partials.product(*weights, self._partials.of(node, inputs), total(factors))
            for inputs, factors in by_partial.items()
        )
