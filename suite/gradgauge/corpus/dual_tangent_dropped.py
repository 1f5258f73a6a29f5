"""A forward-mode tangent on the input does not come out of Inductor's kernel, and nothing says so."""

import torch
from torch import Tensor


def bump(x: Tensor) -> Tensor:
    return torch.exp(-x * x)


def case() -> tuple:
    torch.manual_seed(0)
    return bump, (torch.randn(4, 3, requires_grad=True),)
