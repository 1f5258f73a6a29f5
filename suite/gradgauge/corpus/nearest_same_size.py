"""Nearest resizing picks other pixels than eager on an axis that keeps its length."""

import torch
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    return torch.nn.functional.interpolate(x, scale_factor=(1.2, 1.5))


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(1, 1, 4, 6, requires_grad=True),)
