"""A clamp's limit is a Python float that is annealed, and Inductor keeps an earlier value."""

import torch
from torch import Tensor


class Capped(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor([1.0, 1.5, 2.0]))
        self.cap = 2.0

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.gain).clamp(max=self.cap) * self.gain


def case() -> tuple:
    return Capped(), (torch.linspace(0.1, 1.3, 12).reshape(4, 3),)
