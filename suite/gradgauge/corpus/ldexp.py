"""Eager itself gives a zero gradient wherever ldexp's integer exponent is negative."""

import torch
from torch import Tensor


def rescale(x: Tensor, exponent: Tensor) -> Tensor:
    return torch.ldexp(x, exponent)


def case() -> tuple:
    torch.manual_seed(0)
    return rescale, (torch.randn(4, requires_grad=True), torch.tensor([-2, -1, 0, 3]))
