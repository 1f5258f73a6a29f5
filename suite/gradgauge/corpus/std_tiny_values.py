"""The standard deviation of tiny values underflows, and its gradient with it."""

import torch
from torch import Tensor


def fn(signal: Tensor) -> Tensor:
    return signal.std(-1)


def case() -> tuple:
    torch.manual_seed(0)
    return fn, ((torch.randn(4, 32) * 1e-28).requires_grad_(),)
