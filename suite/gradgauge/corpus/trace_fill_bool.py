"""Tracing a fill with a bool trips an internal assertion."""

import torch
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    return torch.fill(x, True) * x


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(3, requires_grad=True),)
