"""A copy of a batch-norm buffer taken before the update is read after the update in the compiled backward."""

import torch
from torch import Tensor


class Tracked(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(2, momentum=0.5, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        assert self.norm.running_var is not None
        before = self.norm.running_var.clone()
        self.norm(x)
        return x * before


def case() -> tuple:
    torch.manual_seed(0)
    return Tracked(), ((torch.randn(3, 2) * 3).requires_grad_(),)
