"""A model with nothing special about it. A fault that shows here too is the backend's on any model."""

from typing import Any

import torch
from torch import nn


def case() -> tuple[Any, ...]:
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)), (torch.randn(4, 3),)
