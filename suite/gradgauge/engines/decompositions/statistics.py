"""Reductions and activations whose stock decompositions end in ops that engines lack, or lose precision."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradgauge.engines.ops import by_op


def var_mean(
    x: Tensor, dim: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> Any:
    dims = list(dim or range(x.dim()))
    if x.is_complex() or not x.dim():
        return NotImplemented
    freedom = math.prod(x.shape[axis] for axis in dims) - (1 if correction is None else correction)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.mean(dims, keepdim=True)
    centred = wide - mean
    variance = (centred * centred).sum(dims, keepdim=keepdim) / torch.sym_float(torch.sym_max(freedom, 0))
    return variance.to(x.dtype), mean.reshape(variance.shape).to(x.dtype)


def var(*args: Any, **kwargs: Any) -> Any:
    both = var_mean(*args, **kwargs)
    return both if both is NotImplemented else both[0]


def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return grad * (x * gate * (1 - gate) + gate)  # the forward has the first product already


def log1p(x: Tensor) -> Any:
    """The quotient makes up for what the sum rounds away."""
    if not x.is_floating_point():
        return NotImplemented
    total = 1 + x
    return torch.where(total == 1, x, total.log() * torch.where(total == x, 1, x / (total - 1)))


def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    """With the threshold, which the converter ignores, and with no exponential that can overflow."""
    scaled = x if beta == 1 else x * beta
    smooth = scaled.relu() + (-scaled.abs()).exp().log1p()
    return torch.where(scaled > threshold, x, smooth if beta == 1 else smooth / beta)


def softplus_backward(grad: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = x if beta == 1 else x * beta
    return torch.where(scaled > threshold, grad, grad * scaled.sigmoid())


def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    """By doubling. The backward of `prod` is made of it."""
    if not x.dim() or not x.is_floating_point() or dtype not in (None, x.dtype):
        return NotImplemented
    size = x.shape[dim]
    for gap in (1 << power for power in range((size - 1).bit_length())):
        x = torch.cat(
            [x.narrow(dim, 0, gap), x.narrow(dim, gap, size - gap) * x.narrow(dim, 0, size - gap)], dim
        )
    return x


def batch_norm_in_eval(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """torch's own passes through an op that claims to write to the statistics."""
    sizes = (-1, *(1,) * (x.dim() - 2))
    scale = (variance + eps).rsqrt() if weight is None else weight * (variance + eps).rsqrt()
    y = (x - mean.reshape(sizes)) * scale.reshape(sizes)
    y = y if bias is None else y + bias.reshape(sizes)
    return y.to(x.dtype), mean.new_zeros(0), mean.new_zeros(0)


RULES = by_op(
    {
        "_native_batch_norm_legit_no_training.default": batch_norm_in_eval,
        "cumprod.default": cumprod,
        "var_mean.correction": var_mean,
        "var.correction": var,
        "silu_backward.default": silu_backward,
        "log1p.default": log1p,
        "softplus.default": softplus,
        "softplus_backward.default": softplus_backward,
    }
)
