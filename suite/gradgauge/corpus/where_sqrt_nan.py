"""The branch that where does not take gives eager's gradient a NaN."""

import torch
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    return torch.where(x > 0, x.sqrt(), x)


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(6, requires_grad=True),)
