"""A no_grad result starts to require grad once the input is frozen after warm-up."""

import torch
from torch import Tensor


def fn(x: Tensor) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        inv = 2.0 / x
    return x * 3, inv


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(3, requires_grad=True),)
