"""Type promotion, spelled out. Converters cast a scalar to its tensor's dtype, so `count * 0.5` is 0."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from gradgauge.base.compat import example_of
from gradgauge.engines.ops import aten_ops, by_op
from gradgauge.engines.symbols import SYMBOLIC

aten = torch.ops.aten

_COMPARISONS = aten_ops("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = aten_ops("add", "sub", "mul", "div") | _COMPARISONS
_LOGICAL = aten_ops("logical_and", "logical_or", "logical_xor", "logical_not")
_GATHERING = aten_ops("cat", "sum", "prod", "cumsum", "mean")
# The position of the argument that stays a mask.
_MASKS = by_op({"where": 0, "masked_fill": 1})
_IN_RESULT_DTYPE = {*_LOGICAL, *_GATHERING, *_MASKS}


def promoted(node: Node) -> Callable[..., Any] | None:
    """The node's op with its tensors first cast to the dtype that it computes in; None if they have it."""
    op: Any = node.target
    packet, result = op.overloadpacket, node.meta["val"]
    if not isinstance(result, Tensor):
        return None
    args: Any = map_arg(node.args, lambda read: read.meta["val"])
    if packet in _COMPARISONS:
        dtype = torch.result_type(args[0], example_of(args[1]))
    elif packet in _IN_RESULT_DTYPE or (torch.Tag.pointwise in op.tags and result.dtype is not torch.bool):
        dtype = result.dtype
    else:
        return None
    mask = _MASKS.get(packet)
    operands = [arg for position, arg in enumerate(args) if position != mask]
    given = {
        value.dtype for value in (args[0] if packet is aten.cat else operands) if isinstance(value, Tensor)
    }
    # A converter takes a symbolic number for a tensor, and casts nothing.
    has_size = packet in _ARITHMETIC and isinstance(args[1], SYMBOLIC) and not node.kwargs
    if has_size:
        op = packet.Tensor
    if (given <= {dtype} and not has_size) or any(other.is_complex for other in given):
        return None

    def cast(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [cast(part) for part in value]
        if has_size and isinstance(value, SYMBOLIC):
            return aten.scalar_tensor(value, dtype=dtype, device=result.device)
        return value.to(dtype) if isinstance(value, Tensor) else value

    def rule(*args: Any, **kwargs: Any) -> Any:
        return op(*(arg if position == mask else cast(arg) for position, arg in enumerate(args)), **kwargs)

    return rule
