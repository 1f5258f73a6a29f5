"""A hook put on an intermediate after a graph break misses the paths compiled before it."""

import torch
from torch import Tensor


def flip(g: Tensor | None) -> Tensor | None:
    return None if g is None else -g


def fn(x: Tensor) -> Tensor:
    h = torch.sin(x)
    y = h * h
    torch._dynamo.graph_break()
    h.register_hook(flip)
    return y


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(3, requires_grad=True),)
