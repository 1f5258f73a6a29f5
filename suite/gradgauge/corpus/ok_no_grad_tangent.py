"""Forward mode passes through no_grad, as torch means it to, where reverse mode stops."""

import torch
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    with torch.no_grad():
        scale = x.square().mean().sqrt()
    return x / scale


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(5, requires_grad=True),)
