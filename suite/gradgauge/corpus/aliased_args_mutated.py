"""One argument is the tail of another that is written to, and a view of it has the wrong rows."""

import torch
from torch import Tensor

gain = torch.tensor([0.5, 1.0, -1.5], requires_grad=True)


def step(rows: Tensor, tail: Tensor) -> tuple[Tensor, Tensor]:
    rows.mul_(2)
    return rows.sum(0) * gain, tail[0]


def case() -> tuple:
    rows = torch.linspace(1, 12, 12).reshape(4, 3).clone()
    return step, (rows, rows[1:])
