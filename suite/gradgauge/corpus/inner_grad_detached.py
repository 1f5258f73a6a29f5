"""A gradient taken inside forward with create_graph comes back cut off from the weights."""

import torch
from torch import Tensor


def fn(x: Tensor, w: Tensor) -> Tensor:
    energy = (x @ w).sum()
    (force,) = torch.autograd.grad(energy, x, create_graph=True)
    return force.square().sum() + w.sum()


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(2, 3, requires_grad=True), torch.randn(3, 2, requires_grad=True))
