"""Ops that change tensors, restated as ops that do not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradgauge.base.compat import OpOverload, schema
from gradgauge.engines.ops import aten_ops, by_op
from gradgauge.joint.ir.lines import refusal
from gradgauge.joint.ir.sizes import inverse

aten = torch.ops.aten
_FACTORY_OPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format"}


@dataclass(frozen=True)
class View:
    """How a tensor looks into its parent, which has `parent_shape`.

    The parent of an `as_strided` is the whole memory. `taken_of` has the views that led to its argument.
    """

    op: OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]
    parent_shape: Sequence[Any]
    taken_of: tuple["View", ...] = ()


def by_name(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in schema(op).arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def with_defaults(op: OpOverload, args: Sequence[Any]) -> list[Any]:
    """An op's functional variant may lack its defaults."""
    return [*args, *(arg.default_value for arg in schema(op).arguments[len(args) :] if not arg.kwarg_only)]


@cache
def written(op: OpOverload) -> list[str]:
    """The arguments that an op changes."""
    return [arg.name for arg in schema(op).arguments if arg.alias_info and arg.alias_info.is_write]


@cache
def functional_variant(op: OpOverload) -> OpOverload:
    """The op that returns what this one writes, after whatever else it returns."""

    def signature(candidate: OpOverload, ignored: set[str]) -> list[str]:
        return [
            str(arg.type) for arg in schema(candidate).arguments if not (arg.is_out or arg.name in ignored)
        ]

    name = op.overloadpacket.__name__
    stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packets = [getattr(getattr(torch.ops, op.namespace), name, None) for name in (stem, f"{stem}_functional")]
    candidates = [
        getattr(packet, overload) for packet in packets if packet for overload in packet.overloads()
    ]
    for ignored in (set(), _FACTORY_OPTIONS):
        for candidate in candidates:
            if not written(candidate) and signature(candidate, ignored) == signature(op, ignored):
                return candidate
    raise refusal(
        f"{op} changes a tensor in place and has no form that does not",
        "Use an op that returns its result, or move this step out of the compiled function",
    )


def single_views(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], made: Any) -> list[View]:
    """A view for each result of a view op."""
    shape = tuple(args[0].shape)
    if isinstance(made, Tensor):
        return [View(op, args[1:], kwargs, shape)]
    dim = by_name(op, args, kwargs).get("dim", 0)
    if op.overloadpacket is aten.unbind:
        return [View(aten.select.int, (dim, index), {}, shape) for index in range(len(made))]
    views, start = [], 0
    for part in made:
        views.append(View(aten.slice.Tensor, (dim, start, start + part.shape[dim]), {}, shape))
        start = start + part.shape[dim]
    return views


_SCATTERS = by_op(
    {
        "select": "select_scatter.default",
        "slice": "slice_scatter.default",
        "diagonal": "diagonal_scatter.default",
    }
)
_OWN_INVERSES = aten_ops("t", "transpose", "_conj", "_neg_view")
_PARTNERS = by_op({"view_as_real": "view_as_complex.default", "view_as_complex": "view_as_real.default"})


def written_through(view: View, parent: Any, new: Any, apply: Callable[..., Any]) -> Any:
    """The parent's value once its view holds `new`. `apply` records an op on values."""
    packet = view.op.overloadpacket
    if packet in _SCATTERS:
        return apply(_SCATTERS[packet], [parent, new, *view.args], view.kwargs)
    if packet in _OWN_INVERSES:
        return apply(view.op, [new, *view.args], view.kwargs)
    if packet in _PARTNERS:
        dense = apply(aten.clone.default, [new], {"memory_format": torch.contiguous_format})
        return apply(_PARTNERS[packet], [dense], {})
    if packet is aten.permute:
        return apply(view.op, [new, inverse(view.args[0])], {})
    reshapes = view.op is aten.view.default or packet in (aten.squeeze, aten.unsqueeze, aten.expand)
    if reshapes and new.fake.numel() == parent.fake.numel():
        return apply(aten.view.default, [new, list(view.parent_shape)], {})
    if packet is aten.as_strided:
        return apply(aten.as_strided_scatter.default, [parent, new, *view.args], view.kwargs)
    raise refusal(f"it writes through a view made by {packet}", "Clone the view before changing it")
