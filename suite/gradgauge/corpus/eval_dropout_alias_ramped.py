"""Idle dropout returns its input and compilers a copy, which shows once a gate leaves zero."""

import torch
from torch import Tensor


class GatedBlock(torch.nn.Module):
    gate: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.inner = torch.nn.Linear(3, 3)
        self.drop = torch.nn.Dropout(0.1)
        self.register_buffer("gate", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        h = self.inner(x)
        branch = self.drop(h)
        branch += self.gate * x
        return (branch + h).tanh()


def case() -> tuple:
    torch.manual_seed(0)
    return GatedBlock().eval(), (torch.randn(4, 3),)
