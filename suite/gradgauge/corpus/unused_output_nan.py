"""An output left out of the loss is fed zeros in backward, and zero times infinity poisons the gradient."""

import torch
from torch import Tensor


def fn(x: Tensor) -> tuple[Tensor, Tensor]:
    return x * 3, torch.sqrt(x)


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.tensor([0.0, 1.0, 4.0], requires_grad=True),)
