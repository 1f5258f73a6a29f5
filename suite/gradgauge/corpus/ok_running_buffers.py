"""Batch-norm buffers change on every call and one feeds the output, so each call has another gradient."""

import torch
from torch import Tensor


class Tracked(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(3, momentum=0.5)

    def forward(self, x: Tensor) -> Tensor:
        h = torch.tanh(self.norm(x))
        assert self.norm.num_batches_tracked is not None
        return h * self.norm.num_batches_tracked.expand(3).cumsum(0)


def case() -> tuple:
    torch.manual_seed(0)
    return Tracked(), ((torch.randn(6, 3) * 3).requires_grad_(),)
