"""The models behind the `.joint` files here. Each function returns a model and arguments for a size."""

import math
from dataclasses import dataclass

import torch
from torch import nn


class Springs(nn.Linear):
    def forward(self, data):
        x = data["positions"].requires_grad_()
        energy = (super().forward(x).tanh() * data["charges"]).sum()
        return {"energy": energy, "forces": -torch.autograd.grad(energy, x, create_graph=True)[0]}


class Neighbours(nn.Linear):
    def forward(self, x):
        near = (x[:, 0] > 0).nonzero()[:, 0]
        return super().forward(x[near]).sin().sum()


class Branch(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y.exp() if (x.abs().sum() > 0).item() else y


class Aliased(nn.Linear):
    def forward(self, x):
        y = super().forward(x).sin()
        return y, y.t(), x, y.shape[0]


@dataclass(repr=False)
class Result:
    value: torch.Tensor
    parts: list


class Structured(nn.Linear):
    def forward(self, x, *, scale):
        y = super().forward(x)
        return Result(y.square().sum() * scale, [y, None])


def points(size):
    return torch.linspace(-1, 2, size * 3).view(size, 3).sin()


def keyed(size):
    return Springs(3, 2), ({"positions": points(size), "charges": points(size)[:, :1].clone()},), {}


def prologue(size):
    return Neighbours(3, 2), (points(size),), {}


def branch(size):
    return Branch(3, 2), (points(size),), {}


def buffer_write(size):
    return nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Tanh()), (points(size),), {}


def aliased(size):
    return Aliased(3, 2), (points(size),), {}


def structured(size):
    return Structured(3, 2), (points(size),), {"scale": 1.5}


class Staged(nn.Linear):
    """A result that is computed from another, a view of it, a write to the input and a retained gradient."""

    def forward(self, x):
        hidden = super().forward(x.mul_(0.5)).tanh()
        hidden.retain_grad()
        return hidden, hidden.square().sum(), hidden[1:], torch.max(hidden, 0)


class Annealed(nn.Linear):
    def forward(self, x, scale, skipped):
        y = super().forward(x).masked_fill(x[:, :2] > 0.9, -math.inf).exp() * scale
        return y[: (x.shape[0] + 1) // 2].sum() + y.roll(skipped, 0)[0], scale + 1


class Factored(nn.Bilinear):
    """torch 2.14 has removed `cholesky`, and Inductor in 2.16 needs `bilinear` decomposed."""

    def forward(self, x):
        y = super().forward(x, x)
        square = y.T @ y + torch.eye(2)
        if torch.__version__.startswith("2.13."):
            return torch.cholesky(square, upper=True)
        return torch.linalg.cholesky(square, upper=True)


def staged(size):
    return Staged(3, 2), (points(size),), {}


def annealed(size):
    return Annealed(3, 2), (points(size), size / 4, size // 3), {}


def factored(size):
    return Factored(3, 3, 2), (points(size),), {}
