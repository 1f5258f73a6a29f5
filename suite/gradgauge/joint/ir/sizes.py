"""The sizes and layouts of a trace's tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.compat import example_of

Order = tuple[int, ...] | None
"""Dimensions from the outermost in memory to the innermost; None for a contiguous tensor."""


Gaps = tuple[tuple[int, int], ...] | None
"""For a tensor that is not dense, its dimensions from the innermost, each with 0 if it is expanded, 1 if it
follows on from the one before, and 2 after a gap. That decides which reshapes are views."""


@dataclass
class ShapeGuard:
    """The sizes and numbers for which a trace holds. A derivative that is traced later may narrow them."""

    holds: str = "True"
    at_first: str = "True"


def mapped(change: Callable[[Any], Any], argument: Any) -> Any:
    """An op's argument, with each leaf changed."""
    if isinstance(argument, (list, tuple)):
        return [mapped(change, part) for part in argument]
    if type(argument) is dict:
        return {name: mapped(change, part) for name, part in argument.items()}
    return change(argument)


def leaves(argument: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, argument)
    return found


def order_of(tensor: Tensor) -> Order:
    """The layout of a dense tensor. One with gaps or overlaps counts as contiguous."""
    shape, strides = (list(map(example_of, part)) for part in (tensor.shape, tensor.stride()))
    long = [dim for dim, size in enumerate(shape) if size != 1]
    if len(shape) in (4, 5) and 0 not in shape:  # a convolution reads the stride of a single channel too
        channels_last = (0, *range(2, len(shape)), 1)
        if dense_strides(shape, None) != strides == dense_strides(shape, channels_last):
            return channels_last
    ranked = sorted(long, key=lambda dim: -strides[dim])
    if ranked == long or 0 in shape:
        return None
    places = iter(ranked)
    order = tuple(dim if size == 1 else next(places) for dim, size in enumerate(shape))
    dense = dense_strides(shape, order)
    return order if all(strides[dim] == dense[dim] for dim in long) else None


def dense_strides(shape: Sequence[Any], order: Order) -> list[Any]:
    strides, step = [1] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim], step = step, step * shape[dim]
    return strides


def order_of_result(tensor: Tensor) -> Order:
    """The layout of `tensor * 2`, and the order in which dropout draws for a tensor that is not dense."""
    with compat.isolated():
        return order_of(torch.empty_like(tensor, device="meta"))


def gaps_of(tensor: Tensor) -> Gaps:
    if tensor.is_contiguous() or order_of(tensor):
        return None
    found, reach = [], 1
    order = order_of_result(tensor) or range(tensor.dim())  # settles equal strides, as in `x.unfold(0, 2, 1)`
    for dim in sorted((dim for dim in reversed(order) if tensor.shape[dim] > 1), key=tensor.stride):
        stride = tensor.stride(dim)
        found.append((dim, 0 if not stride else 1 if stride == reach else 2))
        reach = stride * tensor.shape[dim] or reach
    return tuple(found)


def strides_with(shape: Sequence[Any], gaps: Gaps) -> list[Any]:
    strides, reach = [1] * len(shape), 1
    for dim, factor in gaps or ():
        strides[dim] = reach * factor
        reach = strides[dim] * shape[dim] if factor else reach
    return strides


def copy_with(tensor: Tensor, gaps: Gaps) -> Tensor:
    copy = tensor.new_empty_strided(tensor.shape, strides_with(tensor.shape, gaps))
    once = tuple(slice(None if stride else 1) for stride in copy.stride())
    copy[once] = tensor[once]
    return copy


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=lambda place: order[place] % len(order))


def is_laid_out(tensor: Tensor, order: Order) -> bool:
    dense = (tensor if order is None else tensor.permute(order)).is_contiguous()
    return dense and not tensor.is_conj() and not tensor.is_neg()


def with_layout(tensor: Tensor, order: Order) -> Tensor:
    """It copies only if it must."""
    return tensor if is_laid_out(tensor, order) else laid_out(tensor, order)


def laid_out(tensor: Tensor, order: Order) -> Tensor:
    """A dense copy."""
    if order is None:
        return tensor.clone(memory_format=torch.contiguous_format)
    return laid_out(tensor.permute(order), None).permute(inverse(order))
