"""`grouped_mm` at its own cost, outside bfloat16, where torch can run it and cannot trace it."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


def _shape(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    groups = ends.shape if right.dim() == 2 else ()
    return left.new_empty(*groups, left.shape[0], right.shape[-1])


@torch.library.custom_op("gradgauge::grouped_mm", mutates_args=())
def grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """The groups divide the rows of `left` if each has a matrix in `right`, and else the inner dimension."""
    result, bounds = _shape(left, right, ends), [0, *ends.tolist()]
    for group, (start, end) in enumerate(pairwise(bounds)):
        if right.dim() == 3:
            torch.mm(left[start:end], right[group], out=result[start:end])
        else:
            torch.mm(left[:, start:end], right[start:end], out=result[group])
    if right.dim() == 3:
        result[bounds[-1] :] = 0
    return result


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, Tensor, None]:
    left, right, ends = ctx.saved_tensors
    if right.dim() == 2:
        return grouped_mm(right, cotangent.mT, ends).T, grouped_mm(left.T, cotangent, ends), None
    # Layers store their weights transposed, and the gradient then needs no copy.
    return grouped_mm(cotangent, right.mT, ends), grouped_mm(cotangent.T, left, ends).mT, None


grouped_mm.register_fake(_shape)
grouped_mm.register_autograd(_backward, setup_context=_save)


def by_groups(
    rows: Tensor, weights: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    if rows.dtype == torch.bfloat16 or (rows.dim(), weights.dim()) != (2, 3) or bias is not None or out_dtype:
        return NotImplemented
    return grouped_mm(rows, weights, offs)
