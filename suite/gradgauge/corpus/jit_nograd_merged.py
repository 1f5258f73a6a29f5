"""The same product under no_grad and outside it is merged into one, so the result loses its graph."""

import torch
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    with torch.no_grad():
        frozen = torch.sin(x)
    return torch.sin(x) + frozen


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(3, requires_grad=True),)
