"""Forward mode over forward mode gives zero through a custom Function."""

from typing import Any

import torch
from torch import Tensor


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x**3

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return 3 * ctx.saved_tensors[0] ** 2 * gradient

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return 3 * ctx.saved_tensors[0] ** 2 * tangent


def fn(x: Tensor) -> Tensor:
    return Cube.apply(x).sum()


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(5, requires_grad=True),)
