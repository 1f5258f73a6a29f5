"""Tracing forgets a no_grad block, so gradient flows through a frozen branch."""

import torch
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    with torch.no_grad():
        scale = x.abs().max()
    return x / scale


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(3, requires_grad=True),)
