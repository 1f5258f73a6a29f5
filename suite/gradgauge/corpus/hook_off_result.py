"""A hook put on a result is not on the returned tensor, so a gradient taken in that tensor skips it."""

import torch
from torch import Tensor


def halve(g: Tensor | None) -> Tensor | None:
    return None if g is None else g / 2


def fn(x: Tensor) -> tuple[Tensor, Tensor]:
    y = x * x
    y.register_hook(halve)
    return y, y


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(3, requires_grad=True),)
