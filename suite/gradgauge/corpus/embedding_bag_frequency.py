"""Eager's embedding_bag scales its gradient by the wrong counts under scale_grad_by_freq."""

import torch
from torch import nn


def case() -> tuple:
    torch.manual_seed(0)
    return nn.EmbeddingBag(20, 6, mode="sum", scale_grad_by_freq=True), (torch.randint(0, 20, (8, 5)),)
