"""The scripted backward of a complex magnitude fails after warm-up."""

import torch
from torch import Tensor


def fn(z: Tensor) -> Tensor:
    return torch.abs(z) * 2.0


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(3, dtype=torch.complex64, requires_grad=True),)
