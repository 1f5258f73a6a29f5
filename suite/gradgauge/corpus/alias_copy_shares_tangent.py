"""In eager's forward mode, alias_copy shares its tangent, so a write to the copy changes the original's."""

import torch
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    y = x.sin()
    torch.alias_copy(y).mul_(2)
    return y


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(3, requires_grad=True),)
