"""Eager's derivative of linalg.solve's tangent takes the matrix's factors for constants."""

import torch
from torch import Tensor


def fn(matrix: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.solve(matrix, right)


def case() -> tuple:
    torch.manual_seed(0)
    return fn, ((torch.randn(3, 3) + 3 * torch.eye(3)).requires_grad_(), torch.randn(3, 2))
