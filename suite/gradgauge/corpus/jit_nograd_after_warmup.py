"""After a warm-up with gradients, a scripted result requires grad even under no_grad."""

import torch
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    return torch.sin(x) * x


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(3, requires_grad=True),)
