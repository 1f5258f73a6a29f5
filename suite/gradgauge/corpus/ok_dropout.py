"""Inductor draws other dropout masks than eager, but each backward matches its own forward."""

import torch
import torch.nn.functional as F
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    return F.dropout(x, 0.5)


def case() -> tuple:
    torch.manual_seed(0)
    return fn, ((torch.rand(32) + 1).requires_grad_(),)
