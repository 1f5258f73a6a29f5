"""The one pass that turns a traced call's writes, views, hooks and stores into an epilogue.

| The function | The rule |
| --- | --- |
| Writes to an input | The new value is one more output, which is copied in. |
| Returns a view of an input or a result | Eager's view ops make it from the real base. |
| Returns several views of an intermediate, or a hooked or `no_grad` one | That base is one more output. |
| Returns another alias, as a custom Function may | The graph's own node returns it, by `as_strided`. |
| Computes a result from a result | Each gets a stage, so that a gradient can stop at the first. |
| Hooks an input or a result, or any tensor beside stages | The tensor is an output, and is hooked for real. |
| Hooks any other tensor | The hook is traced, unless it has effects of its own. |
| Stores into Python state | The store is made with the real outputs. |

`_refuse_what_has_no_rule`, and the guards in `guards/inputs.py`, send every other combination to eager.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from gradgauge.joint.autograd.function import Alias, Stage
from gradgauge.joint.epilogue import aliasing
from gradgauge.joint.epilogue.actions import (
    Action,
    Effect,
    Freeze,
    GuardBackward,
    Hook,
    HookModule,
    Join,
    Return,
    Store,
    UntrackedWrites,
    ViewOf,
    Write,
)
from gradgauge.joint.epilogue.aliasing import Lineage
from gradgauge.joint.epilogue.templates import CallEffects, GraphOutput, Tuple, parts_of
from gradgauge.joint.guards.inputs import InputGuard, NoOverlap, NotAView, WholeMemory
from gradgauge.joint.ir.lines import refusal
from gradgauge.joint.record.hooks import DeferredHooks
from gradgauge.joint.record.recorder import Recorder

Ranked = tuple[float, Action]
"""An action on outputs, and how many other outputs those are computed from."""


@dataclass(frozen=True)
class Input:
    """A traced input: the `leaf` that stands for it, the `fake` that the function got, and its first node."""

    name: str
    leaf: Tensor
    fake: Tensor
    history: object


@dataclass
class Boundary:
    """What the graph must give for the epilogue, and how its outputs relate.

    Attributes:
        seeded: The outputs that eager has too, and can differentiate.
        leaves: The outputs that are new leaves.
        cut_off: The views taken under `no_grad`, by place. The graph gives them detached.
        guards: What the rules assume of the inputs.
    """

    outputs: list[Tensor]
    writes: list[Write]
    seeded: list[int]
    lineage: Lineage = field(default_factory=lambda: Lineage({}, {}))
    views: Sequence[ViewOf] = ()
    aliases: Sequence[Alias] = ()
    stages: Sequence[Stage] = ()
    leaves: Sequence[int] = ()
    cut_off: dict[int, Tensor] = field(default_factory=dict)
    guards: list[InputGuard] = field(default_factory=list)

    @property
    def kept(self) -> list[int]:
        """The outputs in which a caller can differentiate others."""
        return [*self.leaves, *sorted({place for stage in self.stages for place in stage.ancestors})]

    def ranked(self, effects: CallEffects) -> list[Ranked]:
        rank, kept = self.lineage.rank, self.kept
        edits: list[Ranked] = [(rank(view.place), view) for view in self.views]
        edits += [(rank(write.output), write) for write in self.writes if write.output in kept]
        hooks = module_hooks(effects)
        return edits + [(max(map(rank, outputs_in(hook.tensors)), default=0), hook) for hook in hooks]


def boundary_of(
    recorder: Recorder,
    inputs: Sequence[Input],
    results: Sequence[Tensor],
    effects: CallEffects,
    hooks: DeferredHooks,
    transformed: bool,
) -> Boundary:
    _refuse_what_has_no_rule(recorder, inputs, effects, hooks, transformed)
    outputs, writes, fakes = list(results), [], [x.fake for x in inputs]
    for place, x in enumerate(inputs):
        if recorder.binding(x.fake).memory.written:
            writes.append(Write(place, len(outputs), tracked=x.fake.grad_fn is not x.history))
            outputs.append(x.fake if writes[-1].tracked else recorder.detached(x.fake))
    found = Boundary(outputs, writes, [place for place, y in enumerate(outputs) if y.requires_grad])
    if transformed:  # `torch.func` must see each tensor come out of the graph's one node
        return found
    outputs += aliasing.shared_bases(recorder, results, fakes, [tensor for tensor, _ in hooks.tensor_hooks()])
    found.views = aliasing.views(recorder, outputs, fakes, hooks.in_graph())
    for place in (view.place for view in found.views if view.differentiable is None):
        found.cut_off[place], outputs[place] = outputs[place], recorder.detached(outputs[place])
        found.seeded.remove(place)
    viewed = {view.place for view in found.views}
    unviewed = {place: y for place, y in enumerate(outputs) if place not in viewed}
    found.aliases = aliasing.aliases(recorder, unviewed, fakes, {x.input: x.output for x in writes})
    found.lineage = Lineage.of(outputs, hooks.edges())
    found.stages = found.lineage.stages([place for place in found.lineage.edges if place not in viewed])
    found.leaves = [place for place, y in enumerate(outputs) if y.requires_grad and y.is_leaf]
    if not found.kept:  # one node will do
        found.stages = ()
    found.guards += [NoOverlap([write.input for write in writes])] if writes else []
    renewed = [x for x in writes if _differs_on_a_view(recorder, inputs[x.input], x, outputs, hooks)]
    found.guards += [NotAView(write.input) for write in renewed]
    found.guards += [WholeMemory(n) for n, x in enumerate(fakes) if recorder.binding(x).memory.addressed]
    return found


def _differs_on_a_view(
    recorder: Recorder, x: Input, write: Write, outputs: Sequence[Tensor], hooks: DeferredHooks
) -> bool:
    """Whether a gradient would pass other nodes of this written input, were it a view of the caller's."""
    if hooks.may_miss_a_write(x.fake, write.tracked):
        return True
    if not write.tracked:  # after `x.detach().add_(1)`, a view has a new node
        return x.history is not None
    # After `v = x[1:]; x.mul_(2)`, `v` leads straight to the caller's base.
    memory, shown = recorder.binding(x.fake).memory, map(recorder.binding, outputs)
    return memory.read_by_an_older_view or any(y.memory is memory and y.is_older_than_a_write for y in shown)


def _refuse_what_has_no_rule(
    recorder: Recorder, inputs: Sequence[Input], effects: CallEffects, hooks: DeferredHooks, transformed: bool
) -> None:
    for x in inputs:
        if x.leaf is not x.fake and (x.leaf.grad is not None or x.fake.is_leaf):
            cause = f"it runs backward() or detach_() on {x.name}, which was computed outside"
            raise refusal(cause, "Compute it inside the compiled function, or pass it detached")
    for number, real in recorder.found.constants.items():
        stand_in = recorder.stand_ins.get(id(real))
        if stand_in is not None and recorder.binding(stand_in).memory.value.number != number:
            cause = "it changes a tensor that gradgauge cannot reach from the function"
            raise refusal(cause, "Pass that tensor as an argument, or keep it on a module")
    # The function's own `grad(y, x)` would have run a hook that only the epilogue registers.
    unrun = len(effects.hooks) > len(hooks.moved) and recorder.found.differentiates
    if unrun or (effects.hooks and transformed):
        cause = "it calls retain_grad or hooks an input, and also runs autograd itself or is transformed"
        raise refusal(cause, "Do that outside the compiled function")


def outputs_in(templates: object) -> list[int]:
    return [part.place for part in parts_of(templates) if isinstance(part, GraphOutput)]


def module_hooks(effects: CallEffects) -> list[HookModule]:
    """Two for each call: that of its inputs, and that of its outputs."""
    return [
        HookModule(number, call.parts[0], side, are_outputs)
        for number, call in enumerate(effects.module_calls)
        if isinstance(call, Tuple)
        for side, are_outputs in zip(call.parts[1:], (False, True), strict=True)
        if isinstance(side, Tuple)
    ]


def in_order(
    writes: Sequence[Write],
    stages: Sequence[Stage],
    ranked: Sequence[Ranked],
    frozen: Sequence[int],
    effects: CallEffects,
    backward: GuardBackward | None,
) -> Iterator[Action]:
    # Before views are made, since a later write would have torch rebuild their nodes.
    if untracked := [write for write in writes if not write.tracked]:
        yield UntrackedWrites(untracked)
    # A stage takes edges to its ancestors as the caller gets them: viewed, written and hooked.
    joins: list[Ranked] = [(len(stage.ancestors), Join(number)) for number, stage in enumerate(stages)]
    yield from (edits := [action for _, action in sorted([*joins, *ranked], key=lambda pair: pair[0])])
    yield from (write for write in writes if write.tracked and write not in edits)
    yield from map(Freeze, frozen)
    yield Return(effects.result)
    if effects.stores:
        yield Store(effects.stores)
    yield from map(Effect, effects.calls)
    yield from map(Hook, effects.hooks)
    if backward:  # last, so that it takes the function's own hooks for none of the caller's
        yield backward
