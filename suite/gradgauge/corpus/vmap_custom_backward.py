"""Under a compiled vmap(grad) a straight-through backward is replaced by the forward's own derivative."""

from typing import Any

import torch
from torch import Tensor


class RoundThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return torch.round(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        return g


def fn(x: Tensor) -> Tensor:
    return RoundThrough.apply(x) + 0.5 * x


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(3, requires_grad=True),)
