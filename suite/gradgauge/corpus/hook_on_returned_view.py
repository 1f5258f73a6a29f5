"""A hook on a view never runs when the view is returned together with its base."""

import torch
from torch import Tensor


def halve(g: Tensor | None) -> Tensor | None:
    return None if g is None else g / 2


def fn(x: Tensor) -> tuple[Tensor, Tensor]:
    base = x * x
    view = base.t()
    view.register_hook(halve)
    return base, view


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(2, 3, requires_grad=True),)
