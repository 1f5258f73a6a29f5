"""On the hardtanh limit eager picks slope zero and the warm script slope one, and both are valid."""

import torch
import torch.nn.functional as F
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    return F.hardtanh(x * 2, -2.0, 2.0) * 3


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.tensor([1.0, 0.25, -1.0, 4.0], requires_grad=True),)
