"""Pooling's indices and backward, with one pass over the output for each tap of the window."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from gradgauge.engines.decompositions.convolution import Sizes, per_axis
from gradgauge.engines.decompositions.shapes import placed
from gradgauge.engines.ops import by_op

aten = torch.ops.aten


@dataclass(frozen=True)
class _Axis:
    """A sliding window along dimension `dim`, which counts from the end."""

    dim: int
    size: int
    kernel: int
    stride: int
    padding: int
    dilation: int
    ceil: bool

    @property
    def outputs(self) -> int:
        room = self.size + 2 * self.padding - self.dilation * (self.kernel - 1) - 1
        count = (room + (self.stride - 1) * self.ceil) // self.stride + 1
        return count - (self.ceil and (count - 1) * self.stride >= self.size + self.padding)

    def start(self, tap: int) -> int:
        return tap * self.dilation - self.padding

    def places(self, tap: int, device: torch.device) -> Tensor:
        """Where each window's tap falls in the input."""
        return _along(torch.arange(self.outputs, device=device) * self.stride + self.start(tap), self.dim)

    def spread(self, x: Tensor, tap: int) -> Tensor:
        return placed(x, self.dim, self.start(tap), self.stride, self.size)


def _along(values: Tensor, dim: int) -> Tensor:
    return values.reshape(-1, *(1,) * (-dim - 1))


def _axes(
    x: Tensor, count: int, kernel: Sizes, stride: Sizes, padding: Any, dilation: Any, ceil: bool
) -> list[_Axis]:
    sizes = (per_axis(part, count) for part in (kernel, stride or kernel, padding, dilation))
    return [
        _Axis(dim, x.shape[dim], taps, step, margin, gap, ceil)
        for dim, taps, step, margin, gap in zip(range(-count, 0), *sizes, strict=True)
    ]


def _taps(axes: Sequence[_Axis], device: torch.device) -> Iterator[tuple[tuple[int, ...], Tensor, Tensor]]:
    """Each tap, with its flat position in the input for every window, and whether that is inside."""
    for taps in itertools.product(*(range(axis.kernel) for axis in axes)):
        flat: Any = None
        inside = []
        for axis, tap in zip(axes, taps, strict=True):
            places = axis.places(tap, device)
            flat = places if flat is None else flat * axis.size + places
            inside.append(torch.logical_and(places >= 0, places < axis.size))
        yield taps, flat, reduce(torch.logical_and, inside)


def max_pool(
    count: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil: bool = False,
) -> Any:
    """As in eager, the first of equal values wins, and the last NaN."""
    if not x.is_floating_point():
        return NotImplemented
    axes = _axes(x, count, kernel, stride, padding, dilation, ceil)
    pad = []
    for axis in reversed(axes):
        reach = axis.start(axis.kernel - 1) + (axis.outputs - 1) * axis.stride + 1
        pad += [axis.padding, max(reach - axis.size, 0)]
    padded = aten.constant_pad_nd(x, pad, -math.inf)
    best = chosen = seen = None
    for taps, flat, inside in _taps(axes, x.device):
        value = padded
        for axis, tap in zip(axes, taps, strict=True):
            first = tap * axis.dilation
            value = aten.slice.Tensor(
                value, axis.dim, first, first + (axis.outputs - 1) * axis.stride + 1, axis.stride
            )
        if best is None or chosen is None or seen is None:
            best, chosen, seen = value, flat.expand(value.shape), inside
            continue
        wins = torch.logical_or(torch.logical_or(value > best, value.isnan()), seen.logical_not())
        best, chosen = torch.where(wins, value, best), torch.where(wins, flat, chosen)
        seen = torch.logical_or(seen, inside)
    return best, chosen


def max_pool_backward(
    count: int,
    grad: Tensor,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil: bool,
    indices: Tensor,
) -> Tensor:
    axes = _axes(x, count, kernel, stride, padding, dilation, ceil)
    total: Any = None
    for taps, flat, _ in _taps(axes, x.device):
        share = torch.where(indices == flat, grad, grad.new_zeros(()))
        for axis, tap in zip(axes, taps, strict=True):
            share = axis.spread(share, tap)
        total = share if total is None else total + share
    return total


def avg_pool_backward(
    count: int,
    grad: Tensor,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil: bool,
    with_padding: bool,
    divisor: int | None,
) -> Tensor:
    axes = _axes(x, count, kernel, stride, padding, 1, ceil)
    if divisor:
        grad = grad / divisor
    for axis in axes:
        if not divisor:
            margin = axis.padding if with_padding else 0
            first = axis.places(0, grad.device)
            grad = grad / ((first + axis.kernel).clamp(max=axis.size + margin) - first.clamp(min=-margin))
    for axis in axes:
        grad = reduce(torch.add, map(partial(axis.spread, grad), range(axis.kernel)))
    return grad


def adaptive_avg_pool_backward(count: int, grad: Tensor, x: Tensor) -> Tensor:
    for dim in range(-count, 0):
        size, outputs = x.shape[dim], grad.shape[dim]
        windows = [range(out * size // outputs, -(-(out + 1) * size // outputs)) for out in range(outputs)]
        lengths = torch.tensor([len(window) for window in windows], dtype=grad.dtype, device=grad.device)
        grad = _gathered_back(grad / _along(lengths, dim), dim, size, windows)
    return grad


def _gathered_back(grad: Tensor, dim: int, size: int, windows: Sequence[range]) -> Tensor:
    """For each input place along `dim`, the sum of `grad` over the windows that hold it."""
    holders: list[list[int]] = [[] for _ in range(size)]
    for out, window in enumerate(windows):
        for place in window:
            holders[place].append(out)
    with_zero = placed(grad, dim, 0, 1, len(windows) + 1)
    rounds = itertools.zip_longest(*holders, fillvalue=len(windows))
    return reduce(
        torch.add, (with_zero.index_select(dim, torch.tensor(outs, device=grad.device)) for outs in rounds)
    )


RULES = by_op(
    {
        "max_pool2d_with_indices.default": partial(max_pool, 2),
        "max_pool3d_with_indices.default": partial(max_pool, 3),
        "max_pool2d_with_indices_backward.default": partial(max_pool_backward, 2),
        "max_pool3d_with_indices_backward.default": partial(max_pool_backward, 3),
        "avg_pool2d_backward.default": partial(avg_pool_backward, 2),
        "avg_pool3d_backward.default": partial(avg_pool_backward, 3),
        "_adaptive_avg_pool2d_backward.default": partial(adaptive_avg_pool_backward, 2),
        "_adaptive_avg_pool3d_backward.default": partial(adaptive_avg_pool_backward, 3),
    }
)
