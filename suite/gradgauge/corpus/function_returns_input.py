"""A custom Function returns its input, and its backward is lost when both tensors are results."""

from typing import Any

import torch
from torch import Tensor


class HalveGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient / 2


def fn(x: Tensor) -> tuple[Tensor, Tensor]:
    y = x.sin()
    return HalveGradient.apply(y), y


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(3, requires_grad=True),)
