"""Eager's forward mode is wrong for a batch of factors in cholesky_solve."""

import torch
from torch import Tensor


def solve(raw: Tensor, rhs: Tensor) -> Tensor:
    return torch.cholesky_solve(rhs, raw.tril() + 3 * torch.eye(3, dtype=raw.dtype, device=raw.device))


def case() -> tuple:
    torch.manual_seed(0)
    return solve, (torch.rand(3, 3, 3, requires_grad=True), torch.randn(3, 3))
