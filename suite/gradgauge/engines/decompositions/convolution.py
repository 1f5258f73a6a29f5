"""A convolution's backward, as two more convolutions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradgauge.engines.ops import by_op

aten = torch.ops.aten
Sizes = Sequence[int]


def per_axis(sizes: Sizes | int, axes: int) -> list[int]:
    """ATen lets one number stand for every axis."""
    given = [sizes] if isinstance(sizes, int) else list(sizes)
    return given * axes if len(given) == 1 else given


def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    axes = x.dim() - 2
    stride, padding, dilation = (per_axis(sizes, axes) for sizes in (stride, padding, dilation))
    none = [0] * axes
    of_input = of_weight = of_bias = None
    if wanted[0] and transposed:
        whole = aten.convolution(grad, weight, None, stride, padding, dilation, False, none, groups)
        of_input = _window(whole, none, x.shape[2:])
    elif wanted[0]:
        # Cropped afterwards: TensorRT has no output padding larger than the padding.
        whole = aten.convolution(grad, weight, None, stride, none, dilation, True, none, groups)
        of_input = _window(whole, padding, x.shape[2:])
    if wanted[1]:
        wide, narrow = (grad, x) if transposed else (x, grad)
        # The batch is summed over as if it were the channels, and stride and dilation change places.
        images = wide.reshape(wide.shape[0], groups, -1, *wide.shape[2:]).transpose(0, 2).flatten(1, 2)
        taps = aten.convolution(
            images, narrow.transpose(0, 1), None, dilation, padding, stride, False, none, groups
        )
        of_weight = _window(taps, none, weight.shape[2:]).transpose(0, 1)
    if wanted[2]:
        of_bias = grad.sum([0, *range(2, grad.dim())])
    return of_input, of_weight, of_bias


def _window(x: Tensor, starts: Sizes, sizes: Sizes) -> Tensor:
    """A window on the last dimensions, with zeros where it reaches past the end."""
    pad: list[int] = []
    for start, size, there in zip(starts, sizes, x.shape[2:], strict=True):
        pad = [-start, start + size - there, *pad]
    return aten.constant_pad_nd(x, pad)


def convolution_1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Any:
    """In two dimensions, because the converter for one mishandles a weight that is an input."""
    if x.dim() != 3:
        return NotImplemented
    geometry = ([*stride, 1], [*padding, 0], [*dilation, 1], transposed, [*output_padding, 0], groups)
    return aten.convolution(x.unsqueeze(3), weight.unsqueeze(3), bias, *geometry).squeeze(3)


RULES = by_op({"convolution_backward.default": convolution_backward, "convolution.default": convolution_1d})
