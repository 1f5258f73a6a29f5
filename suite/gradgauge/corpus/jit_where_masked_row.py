"""After warm-up the backward of `where` multiplies by its mask, so a fully masked softmax row gives NaN."""

import torch
from torch import Tensor


def fn(logits: Tensor, keep: Tensor, minus_infinity: Tensor) -> Tensor:
    return torch.where(keep, logits, minus_infinity).softmax(-1)


def case() -> tuple:
    torch.manual_seed(0)
    keep = torch.tensor([[True, True], [False, False]])
    return fn, (torch.randn(2, 2, requires_grad=True), keep, torch.tensor(-torch.inf))
