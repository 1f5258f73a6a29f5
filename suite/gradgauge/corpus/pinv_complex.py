"""The compiled gradient of a complex pseudo-inverse has other values."""

import torch
from torch import Tensor


def fn(m: Tensor) -> Tensor:
    return torch.linalg.pinv(m).abs()


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(3, 2, dtype=torch.complex64, requires_grad=True),)
