"""Training on forces: backward() raises, but autograd.grad for the weights silently omits the force term."""

import torch
from torch import Tensor


def energy(pos: Tensor, a: Tensor, w: Tensor) -> Tensor:
    return (torch.tanh(pos.sin().sum(-1, keepdim=True) @ a) @ w).sum()


def case() -> tuple:
    torch.manual_seed(0)
    return energy, tuple(torch.randn(*shape, requires_grad=True) for shape in [(4, 3), (1, 8), (8, 1)])
