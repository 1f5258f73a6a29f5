"""A graph for separate arguments is used again when they overlap, and misses a write."""

import torch
from torch import Tensor


class Fade(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor([0.5, 1.0, -1.5]))

    def forward(self, history: Tensor, x: Tensor) -> Tensor:
        history.mul_(0.5)
        return (history + x) * self.gain


def case() -> tuple:
    torch.manual_seed(0)
    return Fade(), (torch.randn(4, 3), torch.randn(4, 3))
