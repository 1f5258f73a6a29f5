"""A traced call: when it applies, and how it is run in place of the Python function."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradgauge import compat
from gradgauge.engines.symbols import Size, Sizes, evaluate
from gradgauge.joint.autograd.function import GraphFunction
from gradgauge.joint.frontend.output_spec import Filling, filled
from gradgauge.joint.frontend.substitute import CallEffects, CallInputs
from gradgauge.joint.ir.agreement import generators
from gradgauge.joint.ir.lines import SourceLine, refusal
from gradgauge.joint.ir.prologue import EagerPrologue
from gradgauge.joint.ir.sizes import Order, ShapeGuard, is_laid_out, laid_out, order_of
from gradgauge.objects import holders


class OtherBranch(Exception):
    """The data takes Python down another path than the one traced."""

    def __init__(self, line: SourceLine | None = None) -> None:
        super().__init__(f" at {line}" if line else "")
        self.line = line


@dataclass(frozen=True)
class TensorGuard:
    """What a trace assumes of a tensor. A `Size` in `shape` is a bare symbol."""

    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_leaf: bool
    order: Order
    shape: tuple[int | Size, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorGuard":
        layers = compat.layers(tensor)
        requires_grad = any(layer.requires_grad for layer in layers)
        wrapped = len(layers) > 1
        order = None if wrapped else order_of(tensor)
        return cls(
            tensor.dtype, tensor.device, requires_grad, wrapped or tensor.is_leaf, order, (*tensor.shape,)
        )

    def difference(self, other: "TensorGuard") -> str | None:
        """The first property in which a tensor described by `other` fails this guard."""
        for name in ("dtype", "device", "requires_grad", "is_leaf"):
            if getattr(self, name) != getattr(other, name):
                return name
        pairs = zip(self.shape, other.shape, strict=False)
        if len(self.shape) != len(other.shape) or any(type(a) is int and a != b for a, b in pairs):
            return "shape"
        return None if self.order == other.order else "memory layout"


@dataclass(frozen=True)
class Write:
    """An input that the call changes in place, the output that it becomes, and whether autograd sees it."""

    input: int
    output: int
    tracked: bool


@dataclass(frozen=True)
class Condition:
    output: int
    expected: Any
    line: SourceLine | None


@dataclass(frozen=True)
class BoundTrace:
    """A trace, fitted to tensors of known sizes. `copied` are those that it needs denser than they are."""

    trace: "GuardedTrace"
    sizes: Sizes
    copied: Sequence[int]
    holds: str


@dataclass(eq=False)
class GuardedTrace:
    """A forward graph function, and what surrounds it in Python.

    Attributes:
        thawed: Inputs that the function makes require grad; `frozen` are the reverse.
        preserved: Written inputs whose old values a backward may read.
        addressed: Inputs whose memory the function addresses by `as_strided`.
        differentiated: Inputs that require grad, if the function runs autograd itself.
    """

    function: GraphFunction
    effects: CallEffects
    guards: Sequence[TensorGuard]
    shape_guard: ShapeGuard
    writes: Sequence[Write] = ()
    conditions: Sequence[Condition] = ()
    thawed: Sequence[int] = ()
    frozen: Sequence[int] = ()
    preserved: Sequence[int] = ()
    addressed: Sequence[int] = ()
    differentiated: Sequence[int] = ()
    prologues: Sequence[EagerPrologue] = ()
    names: Sequence[str] = field(default_factory=list)

    def plan(self, tensors: Sequence[Tensor], guards: Sequence[TensorGuard]) -> BoundTrace | None:
        sizes: dict[str, Any] = {}
        for mine, given in zip(self.guards, guards, strict=True):
            if mine != given:
                if mine.difference(given):
                    return None
                sizes.update(
                    (repr(a), b) for a, b in zip(mine.shape, given.shape, strict=True) if type(a) is Size
                )
        if min(sizes.values(), default=2) < 2 or not (
            self.prologues or evaluate(self.shape_guard.holds, sizes)
        ):
            return None
        loose = [n for n, tensor in enumerate(tensors) if not is_laid_out(tensor, guards[n].order)]
        return BoundTrace(self, sizes, [] if self.function.transformed else loose, self.shape_guard.holds)

    def run(self, call: CallInputs, plan: BoundTrace) -> Any:
        tensors = call.tensors
        if self.writes or self.differentiated or self.addressed:
            self._refuse_entangled(tensors, plan)
        if self.conditions or self.prologues:
            outputs, sizes = self._attempt(tensors, plan)
        else:
            outputs, sizes = self.function.apply(*self.inputs(tensors, plan)), plan.sizes
        if self.writes:
            self._write_back(tensors, outputs)
        for place in self.frozen:
            tensors[place].requires_grad_(False)
        filling = Filling(outputs, (call.state.objects, call.arguments.objects), sizes)
        result = self.effects.result.fill(filling)
        if self.effects.stores:
            places, grads = call.holders, list(call.grads or ())
            for place, entries in self.effects.stores:
                holders.assign(places[place], filled(entries, filling))
            for tensor, old, new in zip(tensors, grads, call.grads or (), strict=False):
                if new is not old:
                    tensor.grad = new
        return result

    def inputs(self, tensors: Sequence[Tensor], plan: BoundTrace) -> tuple[list[Tensor], Sizes]:
        """What the graph function is given."""
        values = list(tensors)
        for place in self.thawed:
            tensors[place].requires_grad_(True)
        if plan.copied or self.preserved:
            with torch.enable_grad():
                for place in {*plan.copied, *self.preserved}:
                    values[place] = laid_out(values[place], self.guards[place].order)
        if not self.prologues:
            return values, plan.sizes
        sizes = dict(plan.sizes)
        if all(prologue.extend(values, sizes) for prologue in self.prologues) and evaluate(
            self.shape_guard.holds, sizes
        ):
            return values, sizes
        raise OtherBranch

    def _attempt(self, tensors: list[Tensor], plan: BoundTrace) -> tuple[Sequence[Tensor], Sizes]:
        """The graph changes nothing, so it can be run first and its conditions be read after."""
        drawing = generators(tensors) if self.function.executable.program.draws else []
        states = [generator.get_state() for generator in drawing]
        try:
            values, sizes = self.inputs(tensors, plan)
            outputs = self.function.apply(values, sizes)
            for condition in self.conditions:
                if outputs[condition.output].item() != condition.expected:
                    raise OtherBranch(condition.line)
            return outputs, sizes
        except (OtherBranch, RuntimeError, IndexError) as error:
            # An op may reject data that its branch was written to keep from it.
            for generator, state in zip(drawing, states, strict=True):
                generator.set_state(state)
            for place in self.thawed:
                tensors[place].requires_grad_(False)
            if isinstance(error, OtherBranch):
                raise
            raise OtherBranch from error

    def _write_back(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        for write in self.writes:
            if write.tracked:
                with torch.enable_grad():
                    tensors[write.input].copy_(outputs[write.output])
        with torch.no_grad():
            plain = [
                (tensors[write.input], outputs[write.output]) for write in self.writes if not write.tracked
            ]
            if self.function.transformed:
                for target, new in plain:
                    target.copy_(new)
            elif plain:
                compat.copy_all(*zip(*plain, strict=True))

    def _refuse_entangled(self, tensors: Sequence[Tensor], plan: BoundTrace) -> None:
        """The graph takes its inputs to be independent of each other."""
        if self.function.transformed:
            return
        if self.writes and (pair := _overlap(tensors, [write.input for write in self.writes])):
            changed, other = (self.names[place] for place in pair)
            raise refusal(f"it changes {changed} in place, which shares memory with {other}", "Pass a clone")
        for place in self.addressed:
            if place in plan.copied or tensors[place].storage_offset():
                raise refusal(f"as_strided addresses memory around {self.names[place]}", "Pass a clone")
        if self.differentiated:
            self._refuse_related([tensors[place] for place in self.differentiated])

    def _refuse_related(self, tensors: Sequence[Tensor]) -> None:
        for place, tensor in zip(self.differentiated, tensors, strict=True):
            if compat.has_hooks(tensor):
                cause = f"it runs autograd itself, which would call the hook on {self.names[place]}"
                raise refusal(cause, "Remove the hook, or take the gradient outside the compiled function")
        derived = [tensor.grad_fn for tensor in tensors if tensor.grad_fn]
        waiting, seen = [parent for node in derived for parent, _ in node.next_functions], set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += [parent for parent, _ in node.next_functions]
        if seen:
            leaves = {id(getattr(node, "variable", None)) for node in seen}
            for place, tensor in zip(self.differentiated, tensors, strict=True):
                if tensor.grad_fn in seen or id(tensor) in leaves:
                    cause = f"it differentiates in {self.names[place]}, from which another input was computed"
                    raise refusal(cause, "Compute that input inside the compiled function")


def _overlap(tensors: Sequence[Tensor], written: Sequence[int]) -> tuple[int, int] | None:
    """A written tensor and another whose stretches of memory meet."""
    memories = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    if len(set(memories)) == len(memories):
        return None

    def stretch(tensor: Tensor) -> tuple[int, int]:
        span = 1 + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        return tensor.data_ptr(), tensor.data_ptr() + (span * tensor.element_size() if tensor.numel() else 0)

    for place in written:
        start, stop = stretch(tensors[place])
        for other, memory in enumerate(memories):
            if other != place and memory == memories[place]:
                other_start, other_stop = stretch(tensors[other])
                if max(start, other_start) < min(stop, other_stop):
                    return place, other
    return None
