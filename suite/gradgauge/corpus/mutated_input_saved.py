"""The compiled backward keeps an input that the forward then overwrites, and raises."""

import torch
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    y = torch.sin(x.clone())
    x.mul_(2)
    return y


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(3, requires_grad=True).clone(),)
