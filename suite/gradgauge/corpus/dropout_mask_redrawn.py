"""With no activation budget the compiled backward draws another dropout mask than the forward used."""

import torch
import torch.nn.functional as F
from torch import Tensor


def fn(x: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        return F.dropout(x, 0.5)
    with torch.autograd.graph.region_activation_memory_budget(0.0):
        return F.dropout(x, 0.5)


def case() -> tuple:
    torch.manual_seed(0)
    return fn, ((torch.rand(32) + 1).requires_grad_(),)
