"""Adding its own flip to an argument that was just written reads the new values."""

import torch
from torch import Tensor


def fn(x: Tensor, weight: Tensor) -> Tensor:
    x[torch.arange(x.shape[0])] = x * 0.5
    x.add_(x.flip(0))
    return x @ weight


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (
        torch.randn(6, 8),
        torch.randn(8, 3, requires_grad=True),
    )
