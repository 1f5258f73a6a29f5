"""The actions of an epilogue. Each repeats on the caller's own tensors and objects what eager did to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects import holders
from gradgauge.engines.symbols import at
from gradgauge.joint.autograd import stages
from gradgauge.joint.autograd.function import GraphFunction
from gradgauge.joint.autograd.guard import GUARD, StateRead
from gradgauge.joint.call import CallInputs
from gradgauge.joint.epilogue.templates import (
    Called,
    Entries,
    Filling,
    GraphOutput,
    Plain,
    Template,
    Tuple,
    filled,
)
from gradgauge.joint.ir.program import kernel
from gradgauge.joint.ir.sizes import mapped
from gradgauge.joint.record.hooks import unless_undefined


@dataclass(slots=True)
class Frame(Filling):
    """A call whose graph has run. An action may replace one of the `outputs`.

    Attributes:
        values: What the graph was given. `computed` is what it gave.
        held: What each holder that the call stores into held before it.
        link: Joins the later stages to the first.
        module_hooks: torch's `BackwardHook` for each hooked module call so far.
    """

    call: CallInputs
    graph: GraphFunction
    values: list[Tensor]
    computed: Sequence[Tensor]
    held: Sequence[holders.Items]
    module_hooks: dict[int, Any]
    link: Any = None
    result: Any = None


class Action(Protocol):
    def run(self, frame: Frame) -> None: ...


@dataclass(frozen=True)
class Write:
    """An input that the call changes in place, the output that it becomes, and whether autograd sees it."""

    input: int
    output: int
    tracked: bool

    def run(self, frame: Frame) -> None:
        with torch.enable_grad():
            frame.outputs[self.output] = frame.call.tensors[self.input].copy_(frame.outputs[self.output])


@dataclass(frozen=True)
class UntrackedWrites:
    """An optimiser makes hundreds, so they are copied at once."""

    writes: Sequence[Write]

    def run(self, frame: Frame) -> None:
        pairs = [(frame.call.tensors[write.input], frame.outputs[write.output]) for write in self.writes]
        with torch.no_grad():
            # The batched copy takes no negative or conjugate view.
            if frame.graph.transformed or any(x.is_neg() or x.is_conj() for x, _ in pairs):
                for target, new in pairs:
                    target.detach().copy_(new)  # forward mode ignores no_grad, and the tangent must stay
            else:
                compat.copy_all(*zip(*pairs, strict=True))


@dataclass(frozen=True)
class Join:
    """Gives the outputs of one of the graph's stages their autograd node."""

    stage: int

    def run(self, frame: Frame) -> None:
        if self.stage:
            stages.join_later(frame.link, frame.graph.stages[self.stage], frame.computed, frame.outputs)
        else:
            frame.link = stages.join_first(
                frame.graph, frame.values, frame.sizes, frame.computed, frame.outputs
            )


@dataclass(frozen=True)
class ViewOf:
    """An output that is made by eager's own view ops, on an input or an output.

    `differentiable` is None for a view taken under `no_grad`, which requires grad and passes none on.
    """

    place: int
    of_output: bool
    base: int
    ops: tuple[tuple[str, list[Any], dict[str, Any]], ...]
    differentiable: bool | None

    def run(self, frame: Frame) -> None:
        base = (frame.outputs if self.of_output else frame.call.tensors)[self.base]
        view = base.detach() if self.differentiable is False else base
        with torch.set_grad_enabled(bool(self.differentiable)):
            for op, args, kwargs in self.ops:
                view = kernel(op)(view, *mapped(partial(at, frame.sizes), args), **kwargs)
            frame.outputs[self.place] = torch.ops.aten.alias.default(view) if view is base else view


@dataclass(frozen=True)
class HookModule:
    """Puts a module's backward hooks on the inputs of one of its calls, or on the outputs."""

    call: int
    module: Template
    tensors: Tuple
    are_outputs: bool

    def run(self, frame: Frame) -> None:
        if self.call not in frame.module_hooks:
            frame.module_hooks[self.call] = compat.module_backward_hooks(self.module.fill(frame))
        hook = frame.module_hooks[self.call]
        with torch.enable_grad():
            set_up = hook.setup_output_hook if self.are_outputs else hook.setup_input_hook
            for part, tensor in zip(self.tensors.parts, set_up(self.tensors.fill(frame)), strict=True):
                if isinstance(part, GraphOutput):
                    frame.outputs[part.place] = tensor


@dataclass(frozen=True)
class Freeze:
    """The function called `requires_grad_(False)` on an input."""

    input: int

    def run(self, frame: Frame) -> None:
        frame.call.tensors[self.input].requires_grad_(False)


@dataclass(frozen=True)
class Return:
    result: Template

    def run(self, frame: Frame) -> None:
        frame.result = self.result.fill(frame)


@dataclass(frozen=True)
class Store:
    """The new contents of each holder that the call changes. One of them may hold each tensor's `.grad`."""

    contents: tuple[tuple[int, Entries], ...]

    def run(self, frame: Frame) -> None:
        call = frame.call
        places, grads = call.holders, list(call.grads or ())
        for (place, entries), held in zip(self.contents, frame.held, strict=True):
            holders.update(places[place], held, filled(entries, frame))
        for tensor, old, new in zip(call.tensors, grads, call.grads or (), strict=False):
            if new is not old:
                tensor.grad = new


@dataclass(frozen=True)
class Effect:
    """A call that is made for its effect, such as `log.append(loss)`."""

    call: Template

    def run(self, frame: Frame) -> None:
        self.call.fill(frame)

    @property
    def writes_an_array(self) -> bool:
        return isinstance(self.call, Called) and self.call.function == Plain(np.copyto)


@dataclass(frozen=True)
class Hook:
    """A template for a tensor and its hook, which is None for `retain_grad`."""

    pair: Template

    def run(self, frame: Frame) -> None:
        tensor, hook = self.pair.fill(frame)
        _ = tensor.grad_fn  # renews a view's node after a write to its base, or hooking it would crash
        tensor.retain_grad() if hook is None else tensor.register_hook(partial(unless_undefined, hook))


@dataclass(frozen=True)
class GuardBackward:
    """Notes the state that Python code reads in the backward, and the outputs whose values it reads."""

    reads: Sequence[StateRead]
    results: Sequence[int]

    def run(self, frame: Frame) -> None:
        guard: Any = frame.sizes[GUARD]
        if self.reads:
            guard.note_state(self.reads, frame.call.holders)
        for place in self.results:
            guard.note_result(place, frame.outputs[place])
