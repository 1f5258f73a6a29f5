"""The branch that where does not take gives eager's gradient a NaN."""

import torch
from torch import Tensor

from gradgauge.case import Case


def fn(x: Tensor) -> Tensor:
    return torch.where(x > 0, x.sqrt(), x)


def guarded(x: Tensor) -> Tensor:
    return torch.where(x > 0, x.abs().sqrt(), x)


def case() -> Case:
    torch.manual_seed(0)
    return Case(fn, (torch.randn(6, requires_grad=True),), reference=guarded)
