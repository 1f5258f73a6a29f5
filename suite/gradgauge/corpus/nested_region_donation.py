"""A nested compile region that is called several times gets a wrong gradient."""

import torch
from torch import Tensor


@torch.compiler.nested_compile_region
def rms(x: Tensor, weight: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * weight


def fn(x: Tensor, weight: Tensor) -> Tensor:
    for _ in range(3):
        x = rms(x, weight)
    return x.square()


def case() -> tuple:
    torch.manual_seed(0)
    return fn, (
        torch.randn(4, 16, requires_grad=True),
        torch.randn(16, requires_grad=True),
    )
