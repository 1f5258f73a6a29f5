"""Ops whose result depends on how their input lies in memory. An engine has no strides."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from gradgauge.engines.ops import aten_ops
from gradgauge.engines.segmented.nodes import argument, is_sized, is_static, view_root

aten = torch.ops.aten

STRIDED = aten_ops("as_strided.default", "as_strided_copy.default", "as_strided_scatter.default")
# These read only the sizes and strides of their first argument.
_FILLS = (
    "bernoulli.p",
    "normal_functional",
    "uniform",
    "exponential",
    "rand_like",
    "randn_like",
    "randint_like",
)
DRAWS = "random, so that it draws the numbers that eager draws"
_ADDRESSES = "addresses memory beyond its input"


def as_drawn(node: Node, args: Sequence[Any], write: Callable[..., Node]) -> Sequence[Any]:
    """The arguments of a random op, with the first laid out as in eager: draws fill memory in order."""
    first = node.args[0] if node.args else None
    if not isinstance(first, Node) or not is_sized(first.meta["val"]):
        return args
    if str(node.target).removeprefix("aten.").startswith(_FILLS):
        return (blank(first, write), *args[1:])
    if first.meta["val"].is_contiguous() or not is_dense(first.meta["val"]):
        return args
    return (_laid_out(first, args[0], write, DRAWS), *args[1:])


def by_position(node: Node) -> tuple[Callable[..., Any], list[Node]] | None:
    """A strided op as a gather from, or scatter to, the owner of its memory; with the nodes it reads."""
    viewed = node.all_input_nodes[0]
    scatters = node.target is aten.as_strided_scatter.default
    owner = view_root(viewed)
    whole, part = owner.meta["val"], viewed.meta["val"]
    sizes, strides, offset = (argument(node, name) for name in ("size", "stride", "storage_offset"))
    known = is_static(whole) and all(isinstance(number, int) for number in (*sizes, *strides, offset or 0))
    if not known or not is_dense(whole) or whole.dtype != part.dtype or 0 in sizes:
        return None
    start = (part.storage_offset() if offset is None else offset) - whole.storage_offset()
    end = start + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if start < 0 or end >= whole.numel():
        return None
    order = _memory_order(whole)

    def gather(memory: Tensor, sizes: Sequence[int], strides: Sequence[int], start: int) -> tuple[Tensor]:
        return (memory.index_select(0, _positions(sizes, strides, start, memory.device)).reshape(sizes),)

    def read(owned: Tensor) -> tuple[Tensor]:
        return gather(owned.permute(order).reshape(-1), sizes, strides, start)

    def write(owned: Tensor, source: Tensor) -> tuple[Tensor]:
        places = _positions(sizes, strides, start, owned.device)
        memory = owned.permute(order).reshape(-1).scatter(0, places, source.reshape(-1))
        return gather(memory, part.shape, part.stride(), part.storage_offset() - whole.storage_offset())

    return (write, [owner, argument(node, "src")]) if scatters else (read, [owner])


def in_torch(node: Node, made: Mapping[Node, Any], write: Callable[..., Node]) -> Node:
    """A strided op that no gather can stand for, held in PyTorch with the views that lead to it."""

    def replayed(view: Node) -> Node:
        if view is node or view_root(view) is not view:
            args, kwargs = map_arg((view.args[1:], view.kwargs), made.__getitem__)
            return write(
                view.target, (replayed(view.all_input_nodes[0]), *args), kwargs, view, held=_ADDRESSES
            )
        if view.op == "placeholder" or not is_sized(view.meta["val"]):
            return made[view]
        return _laid_out(view, made[view], write, _ADDRESSES)

    return replayed(node)


def blank(like: Node, write: Callable[..., Node], reason: str = DRAWS) -> Node:
    value = like.meta["val"]
    strides = torch.empty_like(torch.empty_strided(value.shape, value.stride(), device="meta")).stride()
    options = {"dtype": value.dtype, "device": value.device}
    return write(aten.empty_strided.default, (list(value.shape), list(strides)), options, like, held=reason)


def _laid_out(like: Node, lowered: Node, write: Callable[..., Node], reason: str) -> Node:
    return write(aten.copy.default, (blank(like, write, reason), lowered), {}, like, held=reason)


def _memory_order(value: Tensor) -> list[int]:
    return sorted(range(value.dim()), key=lambda dim: -value.stride()[dim])


def is_dense(value: Tensor) -> bool:
    """Whether its elements fill a stretch of memory, once each."""
    expected = 1
    for dim in reversed(_memory_order(value)):
        if value.shape[dim] != 1 and value.stride(dim) != expected:
            return False
        expected *= value.shape[dim]
    return True


def _positions(sizes: Sequence[int], strides: Sequence[int], start: int, device: torch.device) -> Tensor:
    positions = torch.full((1,), start, device=device)
    for size, stride in zip(sizes, strides, strict=True):
        positions = (positions.unsqueeze(1) + torch.arange(size, device=device) * stride).reshape(-1)
    return positions
