"""Exact rewrites made while recording. They let equal computations be recognised as equal."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradgauge.base.compat import OpOverload
from gradgauge.engines.ops import aten_ops
from gradgauge.engines.symbols import frozen
from gradgauge.joint.ir.joint_graph import JointGraph, Value

aten = torch.ops.aten
_TO_THE_END = 2**62
_BY_ONE = aten_ops("mul.Tensor", "mul.Scalar", "pow.Tensor_Scalar")


def _same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    """Equal whatever the sizes turn out to be."""
    return list(map(frozen, these)) == list(map(frozen, those))


def simplified(
    joint_graph: JointGraph,
    op: OpOverload,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    apply: Callable[..., Any],
) -> Value | None:
    """A value that equals the op's result, if there is a simpler one."""
    if not args or not isinstance(value := args[0], Value):
        return None
    fake = value.fake
    if op in (aten.view.default, aten.expand.default):
        return value if _same(fake.shape, args[1]) else None
    if op is aten.clone.default:
        keeps_layout = kwargs.get("memory_format") in (None, torch.preserve_format)
        return value if keeps_layout and not (value.base or fake.is_conj() or fake.is_neg()) else None
    if op is aten.slice.Tensor and len(args) == 4:
        return value if frozen(args[2]) == 0 and type(args[3]) is int and args[3] > _TO_THE_END else None
    if op in _BY_ONE and type(args[1]) in (int, float):
        return value if args[1] == 1 and fake.is_floating_point() and not value.base else None
    if op is aten.t.default:
        return apply(aten.permute.default, [value, [1, 0]], {}) if fake.dim() == 2 else value
    if op is aten.permute.default:
        dims = [dim % fake.dim() for dim in args[1]]
        if dims == sorted(dims):
            return value
        if value.step and value.step.op == str(op):
            inner = value.step.args[1]
            return apply(op, [joint_graph.values[value.step.reads[0]], [inner[dim] for dim in dims]], {})
    return None
