"""The ops that cannot be recorded as their schemas describe them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.engines.ops import aten_ops, by_op
from gradgauge.joint.ir.sizes import laid_out, leaves

RESPELT = by_op(
    {
        "_unsafe_view.default": "view.default",
        "_efficientzerotensor.default": "zeros.default",
        "unsafe_split.Tensor": "split.Tensor",
        "unsafe_split_with_sizes.default": "split_with_sizes.default",
    }
)
# These may factorise the transpose of a contiguous matrix, and the traced backward has fixed whether they do.
FACTORISING = aten_ops("_linalg_det.default", "_linalg_slogdet.default", "_linalg_solve_ex.default")
MASKABLE = aten_ops("index.Tensor", "index_put.default", "_index_put_impl.default")
OWN_JVPS = aten_ops(
    "logcumsumexp",  # its backward takes the cotangent's logarithm, which has no derivative at zero
    # These formulas are not the transposes of their backwards, off the matrices that they assume.
    "cholesky",
    "cholesky_inverse",
    "cholesky_solve",
    "linalg_cholesky_ex",
    "_linalg_eigh",
    "triangular_solve",
)


def with_traced_layout(matrix: Tensor) -> Tensor:
    """A copy that is contiguous only if the fake is, whichever strides the graph's own tensor has."""
    return laid_out(matrix, None) if matrix.is_contiguous() else laid_out(matrix.mT, None).mT


def _batch_norm(op: Any, *args: Any) -> Any:
    """Its schema hides that it writes the running statistics."""
    if not args[5] or args[3] is None:
        return NotImplemented
    made = torch.ops.aten._native_batch_norm_legit.default(*args)
    return (*made, args[0].new_empty(0, dtype=torch.uint8))[: len(compat.schema(op).returns)]


def _with_masks(op: Any, data: Tensor, indices: Any, *rest: Any, **kwargs: Any) -> Any:
    """`x[mask]` has a size that only `nonzero` tells. `x[mask] = 0` needs no size."""
    masks = [index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices]
    if not any(masks) or (rest and not rest[0].dim()):
        return NotImplemented
    listed = [x.nonzero().unbind(1) if is_mask else [x] for x, is_mask in zip(indices, masks, strict=True)]
    return op(data, leaves(listed), *rest, **kwargs)


def _masked_select(_: Any, *args: Tensor) -> Tensor:
    data, mask = torch.broadcast_tensors(*args)
    return data.reshape(-1)[mask.reshape(-1)]


# Each takes the op and its arguments, and calls other ops in its place or gives NotImplemented.
RESTATED: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(aten_ops("native_batch_norm.default", "cudnn_batch_norm.default"), _batch_norm),
    **dict.fromkeys(MASKABLE, _with_masks),
    **dict.fromkeys(aten_ops("masked_select.default"), _masked_select),
}
