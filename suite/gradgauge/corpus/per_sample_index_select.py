"""Per-sample gradients through stack and index_select are wrong."""

import torch
from torch import Tensor

PICK, SCALE = torch.tensor([1, 3]), torch.tensor([0.5, -2.0])


def fn(x: Tensor) -> Tensor:
    columns = torch.stack([x[..., i] for i in range(5)], -1)
    return (columns.index_select(-1, PICK) * SCALE).sum(-1)


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(6, 5, requires_grad=True),)
