"""After warm-up the scripted backward of a complex log forgets to conjugate."""

import torch
from torch import Tensor


def fn(z: Tensor, w: Tensor) -> Tensor:
    return (torch.log(z) * w).real


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (
        torch.randn(3, dtype=torch.complex64, requires_grad=True),
        torch.randn(3, dtype=torch.complex64),
    )
