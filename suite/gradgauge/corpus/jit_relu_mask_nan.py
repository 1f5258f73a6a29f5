"""After warm-up relu's scripted backward multiplies an infinite gradient by zero instead of masking it."""

import torch
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    return torch.sqrt(torch.relu(x))


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.tensor([-1.5, 0.25, 4.0], requires_grad=True),)
