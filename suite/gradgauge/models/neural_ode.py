"""A neural ODE, differentiated through the steps of torchdiffeq's Runge-Kutta solver."""

import torch
from torch import Tensor, nn

from gradgauge.case import Case
from gradgauge.models import importing


class Flow(nn.Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        with importing("torchdiffeq"):
            from torchdiffeq import odeint

        self.odeint = odeint
        self.net = nn.Sequential(nn.Linear(features, width), nn.Tanh(), nn.Linear(width, features))

    def field(self, time: Tensor, state: Tensor) -> Tensor:
        return self.net(state)

    def forward(self, start: Tensor) -> Tensor:
        return self.odeint(self.field, start, torch.linspace(0, 1, 4, device=start.device), method="rk4")


def case(samples: int = 256, features: int = 2, width: int = 64) -> Case:
    return Case(Flow(features, width), (torch.randn(samples, features),))
