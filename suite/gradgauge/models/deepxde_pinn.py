"""The residual of Burgers' equation, with DeepXDE's network and its own derivative operators."""

import os

import torch
from torch import Tensor, nn

from gradgauge.case import Case
from gradgauge.models import importing


class Burgers(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        os.environ["DDE_BACKEND"] = "pytorch"  # or DeepXDE chooses one, and saves that in the user's home
        with importing("deepxde"):
            import deepxde

        self.net = deepxde.nn.FNN([2, *[width] * depth, 1], "tanh", "Glorot normal")

    def forward(self, points: Tensor) -> Tensor:
        from deepxde import grad

        points = points.detach().requires_grad_()
        u = self.net(points)
        u_x, u_t, u_xx = (
            grad.jacobian(u, points, j=0),
            grad.jacobian(u, points, j=1),
            grad.hessian(u, points, i=0, j=0),
        )
        grad.clear()
        return (u_t + u * u_x - 0.01 * u_xx).square().mean()


def case(points: int = 1024, width: int = 64, depth: int = 3) -> Case:
    return Case(Burgers(width, depth), (torch.rand(points, 2),))
