"""Eager's tangent of a real base to a complex power is wrong."""

import torch
from torch import Tensor


def fn(z: Tensor, exponent: Tensor) -> Tensor:
    return z.abs() ** exponent


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (
        torch.randn(4, dtype=torch.complex64, requires_grad=True),
        torch.randn(4, dtype=torch.complex64),
    )
