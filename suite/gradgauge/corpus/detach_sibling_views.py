"""Returning slices of a tensor next to its detached copy makes the slices non-differentiable."""

import torch
from torch import Tensor


def fn(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    h = torch.tanh(x)
    return h[:2], h[2:], h.detach()


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(5, requires_grad=True),)
