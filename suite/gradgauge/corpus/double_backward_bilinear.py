"""The mixed second derivative of a compiled matrix product disappears without an error."""

import torch
from torch import Tensor


def fn(x: Tensor, w: Tensor) -> Tensor:
    return x @ w


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(2, 3, requires_grad=True), torch.randn(3, 2, requires_grad=True))
