"""Inductor reads a view with the negative bit as if it had none."""

import torch
from torch import Tensor


class Gain(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor([0.5, 1.0, -1.5]))

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.gain).exp()


def case() -> tuple:
    torch.manual_seed(0)
    return Gain(), (torch.randn(4, 3),)
