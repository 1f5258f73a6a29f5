"""A view that was taken before an assignment to .data sees the new values."""

import torch
from torch import Tensor


def fn(state: Tensor, gain: Tensor) -> Tensor:
    before = state[:]
    state.data = torch.ones(4, 3)
    return before * gain


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (
        torch.randn(4, 3),
        torch.randn(3, requires_grad=True),
    )
