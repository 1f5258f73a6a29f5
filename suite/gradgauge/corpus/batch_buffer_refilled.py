"""The batch is overwritten before the backward. Eager refuses, and Inductor uses the new batch."""

import torch
from torch import Tensor


class Project(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3, 2))

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight


def case() -> tuple:
    torch.manual_seed(0)
    return Project(), (torch.randn(4, 3),)
