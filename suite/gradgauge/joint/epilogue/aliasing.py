"""How a call's results relate to each other and to its inputs: in memory, and in autograd."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.compat import example_of
from gradgauge.base.objects.graph import Edge, edges_under
from gradgauge.engines.symbols import frozen
from gradgauge.joint.autograd.function import Alias, Stage
from gradgauge.joint.epilogue.actions import ViewOf
from gradgauge.joint.ir.sizes import dense_strides, mapped, order_of
from gradgauge.joint.record.functionalize import View
from gradgauge.joint.record.recorder import Binding, Recorder
from gradgauge.joint.rewrites.rows import edge_of


def shared_bases(
    recorder: Recorder, outputs: Sequence[Tensor], inputs: Sequence[Tensor], hooked: Sequence[Tensor]
) -> list[Tensor]:
    """The tensors that are no result, and of which several results are views.

    A write to a view drops its hooks, and the views that led to an `as_strided`. A result with either must
    stay a view, so it counts twice, as does a view that was taken under `no_grad`.
    """
    cut_off = [y for y in outputs if _is_cut_off(y)]
    strided = [y for y in outputs if y.requires_grad and any(v.taken_of for v in recorder.binding(y).views)]
    sharing: dict[Any, list[Tensor]] = {}
    for tensor in (*inputs, *outputs, *hooked, *strided, *cut_off):
        sharing.setdefault(recorder.binding(tensor).memory, []).append(tensor)
    found = []
    for memory, tensors in sharing.items():
        if len(tensors) > 1 and all(recorder.binding(tensor).views for tensor in tensors):
            bases = [compat.view_base(y) for y in tensors if y.requires_grad]
            whole = [y for y in bases if y is not None and not recorder.binding(y).views]
            found.append(whole[0] if whole else recorder.whole(memory))
    return found


def views(
    recorder: Recorder, outputs: Sequence[Tensor], inputs: Sequence[Tensor], hooked: Sequence[Tensor]
) -> list[ViewOf]:
    """The outputs that are plain views. `hooked` tensors have a hook that is part of the graph."""
    binding = recorder.binding
    bases = [*((x, False, n) for n, x in enumerate(inputs)), *((y, True, n) for n, y in enumerate(outputs))]
    owners: dict[Any, tuple[Tensor, bool, int]] = {}
    for base in sorted(bases, key=lambda base: (base[1], not base[0].requires_grad)):
        if not binding(base[0]).views:
            owners.setdefault(binding(base[0]).memory, base)
    by_edge = {
        edge_of(base[0]): base for base in reversed(bases) if base[0].requires_grad and _is_tracked(base[0])
    }
    impure = {binding(x).memory for x in hooked if compat.view_base(x) is not None}
    found = []
    for place, output in enumerate(outputs):
        mine = binding(output)
        route: Sequence[View] = mine.views
        differentiable = None if _is_cut_off(output) else output.requires_grad
        if differentiable is None:
            chosen = next((base for base in bases if base[0] is compat.view_base(output)), None)
            if chosen and mine.memory.written and not chosen[1]:
                continue  # the write would come after the view, and autograd then refuses the view
        elif not differentiable:
            chosen = owners.get(mine.memory)
        else:
            chosen, route = (None, ()) if mine.memory in impure else _viewed(output, route, by_edge)
        if chosen is None or chosen[0] is output or any(output is x for x in inputs):
            continue
        theirs = binding(chosen[0])
        if theirs.memory is mine.memory and all(a is b for a, b in zip(theirs.views, route, strict=False)):
            ops = tuple(
                (str(view.op), mapped(frozen, view.args), view.kwargs) for view in route[len(theirs.views) :]
            )
            found.append(ViewOf(place, chosen[1], chosen[2], ops, differentiable))
    return found


def _is_tracked(tensor: Tensor) -> bool:
    """False for a view that was taken under `no_grad`."""
    return tensor.grad_fn is not None or compat.view_base(tensor) is None


def _is_cut_off(tensor: Tensor) -> bool:
    """Whether such a view requires grad only because its base does, and so is no leaf with a `.grad`."""
    return tensor.requires_grad and not _is_tracked(tensor) and not compat.accumulates_grad(tensor)


def _viewed(view: Tensor, route: Sequence[View], by_edge: Mapping[Edge, Any]) -> tuple[Any, Sequence[View]]:
    """The nearest of `by_edge` from which nothing but built-in view ops lead to `view`, and those ops."""
    base, node = compat.view_base(view), view.grad_fn
    while base is not None and node is not None and node is not base.grad_fn:
        if isinstance(node, torch.autograd.function.BackwardCFunction) or len(node.next_functions) != 1:
            break
        edge = node.next_functions[0]
        if route and node.name().startswith("AsStrided") and edge != edge_of(base):
            route = (*route[0].taken_of, *route)  # its gradient depends on the views below it
        if edge in by_edge:
            return by_edge[edge], route
        node = edge[0]
    return None, route


def aliases(
    recorder: Recorder, outputs: dict[int, Tensor], inputs: Sequence[Tensor], written: Mapping[int, int]
) -> list[Alias]:
    """The remaining outputs that share memory. They keep the graph's own autograd node."""
    binding = recorder.binding
    owners = {binding(y).memory: (y, True, n) for n, y in reversed(outputs.items()) if _owns(binding(y), y)}
    owners.update({binding(x).memory: (x, False, n) for n, x in enumerate(inputs) if _owns(binding(x), x)})
    owners.update({binding(inputs[n]).memory: (inputs[n], True, place) for n, place in written.items()})
    found = []
    for place, output in outputs.items():
        owner, of_output, base = owners.get(binding(output).memory, (output, True, place))
        is_plain = owner.dtype == output.dtype and not (output.is_conj() or output.is_neg())
        if owner is not output and is_plain and _owns(binding(owner), owner):
            offset = frozen(output.storage_offset() - owner.storage_offset())
            geometry = (list(map(frozen, output.shape)), list(map(frozen, output.stride())), offset)
            found.append(Alias(place, of_output, base, geometry))
    return found


def _owns(binding: Binding, tensor: Tensor) -> bool:
    """Whether a tensor is its whole memory, with no gaps."""
    shape, strides = (list(map(example_of, part)) for part in (tensor.shape, tensor.stride()))
    dense = dense_strides(shape, order_of(tensor))
    return not binding.views and all(n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=True))


@dataclass(frozen=True)
class Lineage:
    """Which differentiable outputs are computed from which. `edges` has those that are no leaves."""

    edges: dict[int, Edge]
    ancestors: dict[int, tuple[int, ...]]

    @classmethod
    def of(cls, outputs: Sequence[Tensor], markers: Mapping[int, Any]) -> "Lineage":
        """`markers` gives some outputs, by id, another edge than their own."""
        edges = {
            place: (edge.node, edge.output_nr) if (edge := markers.get(id(y))) else edge_of(y)
            for place, y in enumerate(outputs)
            if y.grad_fn is not None
        }
        ancestors = {}
        for place, (node, _) in edges.items():
            passed = edges_under(node.next_functions) if len(edges) > 1 else {}
            ancestors[place] = tuple(other for other, edge in edges.items() if edge in passed)
        return cls(edges, ancestors)

    def rank(self, place: int) -> float:
        """An output comes after all that have a lower rank."""
        return len(self.ancestors[place]) if place in self.ancestors else math.inf

    def stages(self, places: Sequence[int]) -> list[Stage]:
        found: dict[tuple[int, ...], list[int]] = {(): []}
        for place in sorted(places, key=self.rank):
            found.setdefault(self.ancestors[place], []).append(place)
        return [Stage(tuple(outputs), ancestors) for ancestors, outputs in found.items()]
