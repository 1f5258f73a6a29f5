"""The float32 gradient is a sum of large terms that cancel, so summation order moves it a lot."""

import torch
from torch import Tensor


def fn(gain: Tensor, terms: Tensor) -> Tensor:
    return (gain * terms).sum()


def case() -> tuple:
    torch.manual_seed(0)
    big = torch.randn(100) * 1e6
    terms = torch.cat([big, -big, torch.ones(3)])[torch.randperm(203)]
    return fn, (torch.tensor(0.5, requires_grad=True), terms)
