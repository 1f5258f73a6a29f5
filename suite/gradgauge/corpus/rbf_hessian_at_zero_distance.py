"""Eager's second derivative of a smooth kernel is NaN where two points are one."""

import torch
from torch import Tensor


def fn(a: Tensor, b: Tensor) -> Tensor:
    distance = torch.linalg.norm(a[:, None] - b[None], dim=-1)
    return torch.exp(-distance * distance)


def case() -> tuple:
    torch.manual_seed(0)
    points = torch.randn(5, 3)
    return fn, (points.clone().requires_grad_(), points.clone().requires_grad_())
