"""A shift before layer norm has a gradient of exactly zero, so both sides return only rounding noise."""

import torch
import torch.nn.functional as F
from torch import Tensor


def fn(x: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x + shift, (7,))


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(5, 7, requires_grad=True), torch.randn(5, 1, requires_grad=True))
