"""A layer that is thawed after the first call gets no gradient: Dynamo skips the guards on its weights."""

import torch
from torch import nn


def case() -> tuple:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 1)), (torch.randn(2, 3),)
