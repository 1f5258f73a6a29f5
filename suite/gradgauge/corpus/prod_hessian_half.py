"""Eager's second derivative of prod overflows in float16, though its value fits."""

import torch
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    return x.prod() * 3000


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.tensor([0.02, 1.0, 0.9, 1.1], dtype=torch.float16, requires_grad=True),)
