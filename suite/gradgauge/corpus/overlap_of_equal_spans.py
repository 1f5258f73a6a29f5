"""Two identical intervals: the warm script's overlap gradient is no subgradient."""

import torch
from torch import Tensor


def overlap(start: Tensor, length: Tensor, other_start: Tensor, other_length: Tensor) -> Tensor:
    shared = torch.min(start + length, other_start + other_length) - torch.max(start, other_start)
    return shared / (length + other_length - shared)


def case() -> tuple:
    return overlap, tuple(torch.tensor([v], requires_grad=True) for v in (1.0, 2.0, 1.0, 2.0))
