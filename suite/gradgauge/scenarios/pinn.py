"""Physics-informed networks. Their losses hold derivatives in the points, and training takes one more."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from gradgauge.case import Case


def tanh_network(widths: Sequence[int]) -> nn.Sequential:
    return nn.Sequential(
        *[layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())][:-1]
    )


def gradient(values: Tensor, points: Tensor) -> Tensor:
    slope = torch.autograd.grad([values.sum()], [points], create_graph=True)[0]
    assert slope is not None  # for TorchScript, to which it is optional
    return slope


class Field(nn.Module):
    def __init__(self, dimensions: int, width: int, depth: int) -> None:
        super().__init__()
        self.field = tanh_network([dimensions, *[width] * depth, 1])


class Helmholtz(Field):
    """The squared residual of Δu + u = sin(x) cos(y)."""

    def forward(self, points: Tensor) -> Tensor:
        points = points.detach().requires_grad_(True)
        u = self.field(points).squeeze(-1)
        slope = gradient(u, points)
        laplacian = gradient(slope[:, 0], points)[:, 0]
        for axis in range(1, points.shape[1]):
            laplacian = laplacian + gradient(slope[:, axis], points)[:, axis]
        return (laplacian + u - points[:, 0].sin() * points[:, 1].cos()).square().mean()


class Beam(Field):
    """The squared residual of a vibrating beam's equation, u_tt + u_xxxx = sin(x)."""

    def forward(self, points: Tensor) -> Tensor:
        points = points.detach().requires_grad_(True)
        slope = gradient(self.field(points), points)
        bending = slope[:, 0]
        for _ in range(3):
            bending = gradient(bending, points)[:, 0]
        return (gradient(slope[:, 1], points)[:, 1] + bending - points[:, 0].sin()).square().mean()


class Hessian(Field):
    """The matrix of second derivatives at each point."""

    def forward(self, points: Tensor) -> Tensor:
        return torch.vmap(torch.func.hessian(lambda point: self.field(point).sum()))(points)


def _points(points: int, dimensions: int) -> tuple[Tensor]:
    return (torch.rand(points, dimensions) * 4 - 2,)


def case(points: int, width: int, depth: int = 2, dimensions: int = 2) -> Case:
    return Case(Helmholtz(dimensions, width, depth), _points(points, dimensions))


def beam(points: int, width: int, depth: int) -> Case:
    return Case(Beam(2, width, depth), _points(points, 2))


def hessian(points: int, width: int, depth: int, dimensions: int) -> Case:
    return Case(Hessian(dimensions, width, depth).requires_grad_(False), _points(points, dimensions))
