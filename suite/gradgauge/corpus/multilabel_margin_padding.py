"""multilabel_margin_loss counts the padding of a row of labels."""

import torch
from torch import Tensor


def fn(scores: Tensor) -> Tensor:
    labels = torch.tensor([[0, 2, -1, -1, -1], [1, -1, -1, -1, -1], [0, 3, 4, -1, -1]])
    return torch.nn.functional.multilabel_margin_loss(scores, labels.to(scores.device))


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(3, 5, requires_grad=True),)
