"""A second derivative through a compiled cubic raises."""

import torch
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    return x**3


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(3, requires_grad=True),)
