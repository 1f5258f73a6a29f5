"""A graph takes its inputs to be plain and independent. A call whose inputs are not runs in eager."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects.graph import edges_under, leaf_ids
from gradgauge.base.objects.overlaps import overlapping
from gradgauge.joint.guards.tensors import TensorGuard
from gradgauge.joint.ir.lines import refusal
from gradgauge.joint.ir.sizes import dense_strides, order_of


class InputGuard(Protocol):
    def require(self, tensors: Sequence[Tensor], names: Sequence[str], copied: Sequence[int]) -> None:
        """Raises a refusal. The graph gets a dense copy of each tensor in `copied`."""


@dataclass(frozen=True)
class NoOverlap:
    """A write changes the other argument in `f(x, x[:2])`, and the next row in `f(x.unfold(0, 2, 1))`."""

    written: Sequence[int]

    def require(self, tensors: Sequence[Tensor], names: Sequence[str], copied: Sequence[int]) -> None:
        for place in self.written:
            if not tensors[place].is_contiguous() and _may_overlap_itself(tensors[place]):
                cause = f"it changes {names[place]} in place, whose elements may share memory"
                raise refusal(cause, "Pass a clone")
        # Storages that borrow their memory, as from NumPy, may overlap though they start apart.
        owned = {x.data_ptr() for tensor in tensors if (x := tensor.untyped_storage()).resizable()}
        if len(owned) == len(tensors):
            return
        for place, other in overlapping(tensors):
            if place in self.written:
                cause = f"it changes {names[place]} in place, which shares memory with {names[other]}"
                raise refusal(cause, "Pass a clone")


def _may_overlap_itself(tensor: Tensor) -> bool:
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False


@dataclass(frozen=True)
class NotAView:
    """A write gives a view a new node: after `x.register_hook(h); x.mul_(2)`, it has lost the hook."""

    place: int

    def require(self, tensors: Sequence[Tensor], names: Sequence[str], copied: Sequence[int]) -> None:
        if compat.view_base(tensors[self.place]) is not None:
            cause = f"it writes to {names[self.place]}, a view, which gives it a new autograd node"
            raise refusal(cause, "Pass a clone")


@dataclass(frozen=True)
class WholeMemory:
    """`x.as_strided((2,), (1,), 0)` reads the start of the memory, wherever in it `x` lies."""

    place: int

    def require(self, tensors: Sequence[Tensor], names: Sequence[str], copied: Sequence[int]) -> None:
        if self.place in copied or tensors[self.place].storage_offset():
            cause = f"it depends on how the view {names[self.place]} lies in memory, as with as_strided"
            raise refusal(cause, "Pass a clone")


@dataclass(frozen=True)
class PlainStrides:
    """A dimension of size 1 may have any stride: `x.stride(0)` tells a row from a column's transpose."""

    def require(self, tensors: Sequence[Tensor], names: Sequence[str], copied: Sequence[int]) -> None:
        for x, name in zip(tensors, names, strict=True):
            if 1 in x.shape and list(x.stride()) != dense_strides(x.shape, order_of(x)):
                cause = f"it asks for strides, and {name} has an unusual one in a dimension of size 1"
                raise refusal(cause, "Ask outside")


@dataclass(frozen=True)
class Independent:
    """The function differentiates in `targets` something that it computes from the inputs in `reaching`.

    In `residual(net(t), t)`, eager would also follow the caller's graph from one argument to the other.
    """

    targets: Sequence[int]
    reaching: Sequence[int]

    def require(self, tensors: Sequence[Tensor], names: Sequence[str], copied: Sequence[int]) -> None:
        for place in self.targets:
            if compat.has_hooks(tensors[place]):
                cause = f"it runs autograd itself, which would call the hook on {names[place]}"
                raise refusal(cause, "Remove the hook, or take the gradient outside the compiled function")
        derived = {place: node for place in self.reaching if (node := tensors[place].grad_fn)}
        if not derived or (len(self.targets) == 1 and list(derived) == list(self.targets)):
            return
        nodes = [tensors[place].grad_fn for place in self.targets]
        oldest = min(compat.node_number(node) if node else -1 for node in nodes)
        start = [edge for node in derived.values() for edge in node.next_functions]
        # No node that is older than the targets is entered, or a rollout would be quadratic.
        edges = edges_under(start, lambda node: compat.node_number(node) > oldest)
        leaves = leaf_ids(edges)
        for place in self.targets:
            if (tensors[place].grad_fn, tensors[place].output_nr) in edges or id(tensors[place]) in leaves:
                cause = f"it differentiates in {names[place]}, from which another input was computed"
                raise refusal(
                    cause, "Differentiate in a clone of it, or compute that input inside the function"
                )


@dataclass(frozen=True)
class OutsideInferenceMode:
    """A trace answers `torch.is_inference_mode_enabled()` with False."""

    def require(self, tensors: Sequence[Tensor], names: Sequence[str], copied: Sequence[int]) -> None:
        if torch.is_inference_mode_enabled():
            raise refusal(
                "it asks whether inference mode is on, and a trace is made outside it", "Use no_grad"
            )


class TrueRequiresGrad:
    """A trace answers `x.requires_grad` with True if `x` has a tangent, or requires grad beneath `vmap`."""

    def require(self, tensors: Sequence[Tensor], names: Sequence[str], copied: Sequence[int]) -> None:
        turned_on = compat.in_forward_mode() and not torch.is_grad_enabled()
        if turned_on or any(TensorGuard.of(x).requires_grad != x.requires_grad for x in tensors):
            cause = "it asks what requires grad, and in forward mode or under vmap a trace cannot tell"
            raise refusal(cause, "Compile around the transform")
