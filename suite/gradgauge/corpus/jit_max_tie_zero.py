"""After warm-up a scripted maximum of equal tensors gives both sides zero, which is no subgradient."""

import torch
from torch import Tensor


def fn(a: Tensor, b: Tensor) -> Tensor:
    return torch.max(a * 2, b * 2) * 1.5


def case() -> tuple:
    torch.manual_seed(0)
    a = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    return fn, (a, torch.tensor([1.0, 5.0, 0.0], requires_grad=True))
