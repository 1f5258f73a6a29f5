"""After warm-up, TorchScript's gradient in one result lacks the part that comes from another result."""

import torch
from torch import Tensor


def fn(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    hidden = x * w
    return hidden, hidden * w, hidden.t()


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (torch.randn(4, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True))
