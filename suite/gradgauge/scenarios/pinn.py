"""A physics-informed network. Its loss holds a Laplacian, so training takes a third derivative."""

import torch
from torch import Tensor, nn

from gradgauge.case import Case


def gradient(values: Tensor, points: Tensor) -> Tensor:
    slope = torch.autograd.grad([values.sum()], [points], create_graph=True)[0]
    assert slope is not None  # for TorchScript, to which it is optional
    return slope


class Helmholtz(nn.Module):
    """The squared residual of Δu + u = sin(x) cos(y)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.field = nn.Sequential(
            nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
        )

    def forward(self, points: Tensor) -> Tensor:
        points = points.detach().requires_grad_(True)
        u = self.field(points).squeeze(-1)
        slope = gradient(u, points)
        laplacian = gradient(slope[:, 0], points)[:, 0] + gradient(slope[:, 1], points)[:, 1]
        return (laplacian + u - points[:, 0].sin() * points[:, 1].cos()).square().mean()


def case(points: int, width: int) -> Case:
    return Case(Helmholtz(width), (torch.rand(points, 2) * 4 - 2,))
