"""A custom op's backward reads its cotangent as flat memory, which is wrong for a slice."""

import torch
from torch import Tensor


@torch.library.custom_op("gradgauge_corpus::cube", mutates_args=())
def cube(x: Tensor) -> Tensor:
    return (x**3).contiguous()


@torch.library.custom_op("gradgauge_corpus::cube_backward", mutates_args=())
def cube_backward(grad: Tensor, x: Tensor) -> Tensor:
    flat = grad.as_strided((grad.numel(),), (1,))  # as a kernel reads a pointer
    return (3 * x.flatten() ** 2 * flat).view(x.shape)


cube.register_fake(lambda x: x.new_empty(x.shape))
cube_backward.register_fake(lambda grad, x: x.new_empty(x.shape))
cube.register_autograd(
    lambda ctx, grad: cube_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def cubed(x: Tensor) -> Tensor:
    return cube(x)


def case() -> tuple:
    torch.manual_seed(0)
    return cubed, (torch.randn(4, 3, requires_grad=True),)
