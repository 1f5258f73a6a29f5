"""Overlapping as_strided windows get a wrong compiled gradient."""

import torch
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    return (x * 2).as_strided((3, 2), (1, 1))


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(4, requires_grad=True),)
