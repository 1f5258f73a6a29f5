"""What GPU kernels demand of the memory that they read, and a CPU's do not."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradgauge.engines.ops import by_op

# The position of the bias among the arguments of CUDA's memory-efficient attention.
_BIAS_AT = by_op(
    {
        "_scaled_dot_product_efficient_attention.default": 3,
        "_scaled_dot_product_efficient_attention_backward.default": 4,
    }
)
_BIAS_ROW = 16  # elements


def aligned(tensor: Tensor, boundary: int) -> Tensor:
    """A copy, if it starts between two multiples of `boundary` bytes, as a slice may."""
    return tensor.clone() if tensor.data_ptr() % boundary else tensor


def aligning_bias(op: Any) -> Callable[..., Any]:
    """`op`, for arguments that may have been copied since eager laid them out.

    Attention refuses a bias whose rows are not aligned. Eager pads and slices it, and a copy undoes that.
    """
    if op not in _BIAS_AT:
        return op
    at = _BIAS_AT[op]

    def attend(*args: Any, **kwargs: Any) -> Any:
        bias = args[at]
        if bias is not None and (
            bias.stride(-1) != 1 or any(step % _BIAS_ROW for step in bias.stride()[:-1])
        ):
            *rows, length = bias.shape
            bias = bias.new_empty(*rows, length + -length % _BIAS_ROW)[..., :length].copy_(bias)
        return op(*args[:at], bias, *args[at + 1 :], **kwargs)

    return attend
