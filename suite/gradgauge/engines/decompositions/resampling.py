"""The backward of resizing and padding. Each forward is a weighted gather, and autograd transposes it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.base.compat import torch_decompositions
from gradgauge.engines.ops import by_op

aten = torch.ops.aten

_RESIZES = (
    *(f"upsample_nearest{axes}d" for axes in (1, 2, 3)),
    *(f"_upsample_nearest_exact{axes}d" for axes in (1, 2, 3)),
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_bicubic2d",
    "upsample_trilinear3d",
)
_PADS = tuple(f"{kind}_pad{axes}d" for kind in ("reflection", "replication") for axes in (1, 2, 3))


def _transposed(name: str, grad: Tensor, input_sizes: Sequence[int], *args: Any) -> Any:
    gather = torch_decompositions(getattr(aten, name).default)[0]
    _, pull_back = torch.func.vjp(lambda x: gather(x, *args), grad.new_zeros(input_sizes))[:2]
    return pull_back(grad)[0]


def resize_backward(
    name: str, grad: Tensor, sizes: Sequence[int], input_sizes: Sequence[int], *args: Any
) -> Any:
    if "nearest" not in name:
        return _transposed(name, grad, input_sizes, sizes, *args)
    for dim, outputs in enumerate(sizes, start=-len(sizes)):
        size, scale = input_sizes[dim], (*args, None, None, None)[len(sizes) + dim]
        if outputs % size or (scale and scale * size != outputs):
            # At other ratios, torch's kernels do not all round alike.
            return NotImplemented
        grad = grad.unflatten(dim, (size, outputs // size)).sum(dim)
    return grad


def pad_backward(name: str, grad: Tensor, x: Tensor, padding: Sequence[int]) -> Any:
    return _transposed(name, grad, x.shape, padding)


RULES = by_op(
    {
        **{f"{name}_backward.default": partial(resize_backward, name) for name in _RESIZES},
        **{f"{name}_backward.default": partial(pad_backward, name) for name in _PADS},
    }
)
