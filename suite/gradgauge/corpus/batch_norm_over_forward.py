"""Eager's derivative of batch_norm's tangent takes the batch's statistics for constants."""

import torch
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    return torch.nn.functional.batch_norm(x, None, None, training=True)


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(4, 3, requires_grad=True),)
