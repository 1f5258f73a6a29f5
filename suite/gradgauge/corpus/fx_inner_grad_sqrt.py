"""A traced inner gradient of a square root replays with its saved result detached."""

import torch
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    (slope,) = torch.autograd.grad(torch.sqrt(x * x + 1).sum(), x, create_graph=True)
    return slope


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(3, requires_grad=True),)
