"""Within bfloat16 rounding of the margin, the compiled gradient is the float64 one and eager's is not."""

import torch
import torch.nn.functional as F
from torch import Tensor


def fn(a: Tensor, b: Tensor, sign: Tensor) -> Tensor:
    return F.margin_ranking_loss(a, b, sign, margin=1.2)


def case() -> tuple:
    torch.manual_seed(0)
    a = torch.tensor([1.203125, 0.5], dtype=torch.bfloat16, requires_grad=True)
    return fn, (a, torch.zeros(2, dtype=torch.bfloat16), torch.ones(2, dtype=torch.bfloat16))
