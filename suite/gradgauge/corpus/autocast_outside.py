"""A layer opts out of autocast, and yet its compiled backward runs in half precision."""

import torch
from torch import Tensor


class PreciseHead(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3, 2))

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return (x.float() @ self.weight) * 1e5


def case() -> tuple:
    torch.manual_seed(0)
    return PreciseHead(), (torch.randn(4, 3),)
