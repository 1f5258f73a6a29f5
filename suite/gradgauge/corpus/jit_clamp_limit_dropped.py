"""After warm-up, TorchScript gives no gradient to a tensor that is a clamp's limit."""

import torch
from torch import Tensor


def fn(x: Tensor, lowest: Tensor) -> Tensor:
    return torch.clamp(x, lowest) * x


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(4, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True))
