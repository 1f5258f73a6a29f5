"""The case behind `probe_calls.json`."""

import torch
from torch import nn


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.h = nn.BatchNorm1d(3), [nn.Parameter(torch.ones(3))]

    def forward(self, x, extra):
        y = self.body(x) * self.h[0] if x.dim() == 2 and not extra["plain"] else x * self.h[0]
        return {"sine": y.sin(), "cube": (y * extra["scale"]) ** 3}


def case():
    x = torch.randn(4, 3, requires_grad=True)
    return Heads().eval(), (x, {"scale": torch.rand(3), "plain": False})
