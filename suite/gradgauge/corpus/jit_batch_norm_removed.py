"""After warm-up, TorchScript removes a BatchNorm whose result is unused, and its statistics stop."""

import torch
from torch import Tensor


class Tracking(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.statistics = torch.nn.BatchNorm1d(3, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        self.statistics(x)
        return x.sin()


def case() -> tuple:
    torch.manual_seed(0)
    return Tracking(), (torch.randn(4, 3, requires_grad=True),)
