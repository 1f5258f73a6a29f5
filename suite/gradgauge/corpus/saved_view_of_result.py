"""A result is overwritten after it was saved as a view. Eager refuses, and the new values are used."""

import torch
from torch import Tensor


def fn(x: Tensor) -> tuple[Tensor, Tensor]:
    view = (x + 1).t()
    return view * view, view


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(2, 3, requires_grad=True),)
