"""The head that the loss leaves out gets zeros where eager leaves None, so weight decay shrinks it."""

import torch
from torch import Tensor

from gradgauge.case import Case


class TwoHeads(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = torch.nn.Linear(3, 4)
        self.main = torch.nn.Linear(4, 2)
        self.spare = torch.nn.Linear(4, 2)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        h = self.trunk(x).tanh()
        return self.main(h), self.spare(h)


def case() -> Case:
    torch.manual_seed(0)
    return Case(TwoHeads(), (torch.randn(4, 3),), loss=lambda heads: heads[0].square().sum())
