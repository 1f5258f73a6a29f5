"""Compiled around jvp, a straight-through rounding loses its own rule and gives a zero tangent."""

from typing import Any

import torch
from torch import Tensor


class RoundThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.round()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent.clone()


def quantise(x: Tensor) -> Tensor:
    return RoundThrough.apply(x * 4) / 4


def case() -> tuple:
    torch.manual_seed(0)
    return quantise, (torch.randn(4, 3, requires_grad=True),)
