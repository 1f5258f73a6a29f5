"""A loss threshold derived from the batch size stays at an old value from the third batch size on."""

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.compiler.disable
def width_for(x: Tensor) -> float:
    return 1.0 / len(x)


def fn(x: Tensor) -> Tensor:
    width = width_for(x)
    return F.huber_loss(x * width, torch.zeros_like(x), delta=width + 0.01, reduction="none")


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.tensor([3.0, -4.0, 0.125], requires_grad=True),)
