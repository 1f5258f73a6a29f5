"""A write through unfold with gaps between its windows changes the gaps too."""

import torch
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    h = x * 2
    h.unfold(1, 2, 4).mul_(0.5)
    return h.tanh()


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(4, 10, requires_grad=True),)
