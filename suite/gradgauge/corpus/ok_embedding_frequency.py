"""A gradient that is scaled by frequency differs from the slope on purpose."""

import torch
from torch import nn


def case() -> tuple:
    torch.manual_seed(0)
    return nn.Embedding(20, 6, scale_grad_by_freq=True), (torch.randint(0, 20, (8, 5)),)
