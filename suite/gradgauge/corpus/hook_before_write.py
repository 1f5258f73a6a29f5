"""A hook put on an input before a write in place ends up on the value after the write."""

import torch
from torch import Tensor


def halve(g: Tensor | None) -> Tensor | None:
    return None if g is None else g / 2


def fn(x: Tensor) -> Tensor:
    x.register_hook(halve)
    x.mul_(2)
    return x * x


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(3, requires_grad=True).clone(),)
