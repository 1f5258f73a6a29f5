"""How each autograd node carries a tangent, if it keeps the rows of its inputs apart.

A tangent has one more dimension than its tensor, in front, for a batch of directions. It has a single row
as long as all rows are alike.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects.graph import Edge
from gradgauge.engines.symbols import frozen

"""A node of an autograd graph, and which of its outputs."""
Shape = Sequence[Any]

_RESHAPES = ("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias")
# Some releases of torch do not tag these as pointwise.
_ACTIVATIONS = ("gelu", "silu", "mish", "softplus", "elu", "celu", "log_sigmoid", "leaky_relu", "rsub")


class Unproven(Exception):
    """A rewrite cannot prove what it needs."""


@dataclass(frozen=True)
class RowRule:
    """Only the inputs at `places` may have a tangent.

    Attributes:
        push: For a linear node, the result's tangent from theirs. A pointwise node has none.
        drops: Whether the result leaves out a part of its input.
    """

    places: Sequence[int]
    push: Callable[..., Tensor] | None = None
    drops: bool = False


def edge_of(tensor: Tensor) -> Edge:
    found = compat.gradient_edge(tensor)
    return found.node, found.output_nr


def owner_of(tensor: Tensor) -> Tensor:
    """The base of a view, or else the tensor itself."""
    return tensor if (base := compat.view_base(tensor)) is None else base


def op_of(node: Any) -> str:
    """Empty for a custom Function, whose name has no number."""
    match = re.fullmatch(r"(\w+)Backward\d+", node.name())
    return match[1] if match else ""


@cache
def is_pointwise(op: str) -> bool:
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", op).lower().removesuffix("_backward")
    packet = None if name in ("", "max", "min") else getattr(torch.ops.aten, name, None)  # these two reduce
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return name in _ACTIVATIONS or any(torch.Tag.pointwise in overload.tags for overload in overloads)


def same_rows(this: Shape, that: Shape) -> bool:
    return bool(this and that) and frozen(this[0]) == frozen(that[0])


def row_rule(edge: Edge) -> RowRule:
    """A node that may mix rows, or that is not known, lets no input have a tangent."""
    node, shape = edge[0], compat.shape_at(*edge)
    sources = [compat.shape_at(*source) if source[0] else () for source in node.next_functions]
    op = op_of(node) if compat.dtype_at(*edge).is_floating_point else ""  # a complex backward conjugates
    if is_pointwise(op) or op == "Expand":
        alike = [n for n, x in enumerate(sources) if len(x) == len(shape) and same_rows(x, shape)]
        return RowRule(alike, _itself if op == "Expand" else None)
    rule = (_product(op, node) or _rearrangement(op, edge, shape, sources)) if shape else None
    return rule if rule and all(same_rows(sources[n], shape) for n in rule.places) else RowRule(())


def _itself(tangent: Tensor) -> Tensor:
    return tangent


def _product(op: str, node: Any) -> RowRule | None:
    def times(tangent: Tensor, matrix: Tensor) -> Tensor:
        return tangent.flatten(0, 1).mm(matrix).view(*tangent.shape[:2], matrix.shape[1])

    if op == "Mv":
        return RowRule([0], lambda t: times(t, compat.saved(node, "vec")[:, None])[..., 0])
    if op == "Mm" or (op == "Addmm" and compat.saved(node, "alpha") == 1):
        return RowRule([int(op == "Addmm")], lambda t: times(t, compat.saved(node, "mat2")))
    return None


def _rearrangement(op: str, edge: Edge, shape: Shape, sources: Sequence[Shape]) -> RowRule | None:
    node, number = edge
    if op in _RESHAPES:
        return RowRule([0], lambda t: t.reshape(*t.shape[:2], *shape[1:]))
    if op == "Permute":
        order = [dim % len(shape) + 1 for dim in compat.saved(node, "dims")]
        return RowRule([0], lambda t: t.permute(0, *order)) if order[0] == 1 else None
    if op == "Index":  # as in x[:, [0]]
        rows, *picks = compat.saved(node, "indices")
        is_plain = rows is None and len(picks) == 1 and picks[0].dtype == torch.int64
        return RowRule([0], lambda t: t[:, :, picks[0]], drops=True) if is_plain else None
    if op in ("Sum", "Mean") and (given := compat.saved(node, "dim")):
        dims = [dim % len(sources[0]) + 1 for dim in given]
        reduce = getattr(torch, op.lower())
        return None if 1 in dims else RowRule([0], lambda t: reduce(t, dims, compat.saved(node, "keepdim")))
    if op not in ("Select", "Slice", "Split", "SplitWithSizes", "Unbind", "Cat", "Stack"):
        return None
    dim = compat.saved(node, "dim") % len(shape if op in ("Cat", "Stack") else sources[0])
    if dim == 0:  # a slice that keeps every row is the identity
        return RowRule([0], _itself) if op == "Slice" else None
    if op in ("Cat", "Stack"):
        places = [n for n, source in enumerate(sources) if source]
        return RowRule(places, partial(_joined, node, op, dim, shape, places))
    if op in ("Select", "Unbind"):
        index = number if op == "Unbind" else compat.saved(node, "index")
        return RowRule([0], lambda t: t.select(dim + 1, index), drops=True)
    if op == "Slice":
        span = slice(*(compat.saved(node, name) for name in ("start", "end", "step")))
    else:
        start = sum(compat.shape_at(node, earlier)[dim] for earlier in range(number))
        span = slice(start, start + shape[dim])
    return RowRule([0], lambda t: t[(*[slice(None)] * (dim + 1), span)], drops=True)


def _joined(
    node: Any, op: str, dim: int, shape: Shape, places: Sequence[int], *tangents: Tensor | None
) -> Tensor:
    given = {place: tangent for place, tangent in zip(places, tangents, strict=True) if tangent is not None}
    some = max(given.values(), key=lambda tangent: frozen(tangent.shape[1]) != 1)
    # Its backward gives the shapes, also of the inputs that need no gradient.
    pieces = node(some.new_zeros(()).expand(shape))
    sizes = [piece.shape for piece in (pieces if isinstance(pieces, tuple) else [pieces])]
    parts = [
        given.get(n, some.new_zeros(())).expand(*some.shape[:2], *size[1:]) for n, size in enumerate(sizes)
    ]
    return getattr(torch, op.lower())(parts, dim + 1)
