"""Tracing inlines a custom Function's forward and discards its gradient-reversing backward."""

from typing import Any

import torch
from torch import Tensor


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        return -g


def fn(x: Tensor) -> Tensor:
    return torch.sin(Reverse.apply(x))


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(3, requires_grad=True),)
