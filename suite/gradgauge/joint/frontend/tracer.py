"""Tracing a call: the function runs once on fake tensors, and the result is checked against eager."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge import compat
from gradgauge.compat import example_of, symbol_of
from gradgauge.engines import find_engine
from gradgauge.engines.symbols import Size, frozen
from gradgauge.joint.autograd.derive import Deriver, GradLeaf, TracedGraph
from gradgauge.joint.autograd.executable import BuildCache
from gradgauge.joint.autograd.function import Alias
from gradgauge.joint.frontend import torchscript
from gradgauge.joint.frontend.eager_run import EagerRun, run_in_eager
from gradgauge.joint.frontend.substitute import CallInputs, CallResult, call_with_tensors, substituting
from gradgauge.joint.frontend.trace import Condition, GuardedTrace, TensorGuard, Write
from gradgauge.joint.frontend.verifying import verify
from gradgauge.joint.ir.lines import Refusal, as_refusal, refusal
from gradgauge.joint.ir.sizes import dense_strides, order_of
from gradgauge.joint.record.data_dependent import RealValues
from gradgauge.joint.record.interception import Interceptor, optimisers_unbatched
from gradgauge.joint.record.recorder import Recorder
from gradgauge.objects import holders
from gradgauge.objects.swapping import differ, showing

Dimensions = Collection[tuple[int, int]]


def trace(
    call: CallInputs,
    guards: Sequence[TensorGuard],
    names: Sequence[str],
    free: Dimensions | None,
    build_cache: BuildCache,
) -> GuardedTrace:
    """`free` are the dimensions to keep symbolic, if the function allows it. None fixes all sizes."""
    transformed = compat.transforms_active()
    with compat.isolated():
        eager_run = run_in_eager(call, guards)
        if _starts_an_optimiser(call, eager_run.called):
            build_cache = BuildCache(find_engine("eager"))
        for dimensions in (None,) if free is None else (free, None):
            try:
                return _Tracer(call, guards, names, eager_run, build_cache, transformed).run(dimensions)
            except Exception as error:
                failure = error
                eager_run = run_in_eager(call, guards) if dimensions is not None else eager_run
    raise as_refusal(failure) from (failure.__cause__ if isinstance(failure, Refusal) else failure)


def _starts_an_optimiser(call: CallInputs, called: CallResult) -> bool:
    """Such a call never comes again, so building its graph would be a waste."""
    optimisers = [
        x for x in (*call.state.objects, *call.arguments.objects) if isinstance(x, torch.optim.Optimizer)
    ]
    changed = {id(call.holders[place]) for place, _ in called.effects.stores}
    return any(not optimiser.state and id(optimiser.state) in changed for optimiser in optimisers)


@contextmanager
def _scene(places: Sequence[Any], contents: Sequence[holders.Items]) -> Iterator[None]:
    with showing(places, contents), substituting():
        yield
        if any(differ(holders.items(place), held) for place, held in zip(places, contents, strict=True)):
            raise refusal("a hook or custom backward stores into Python state", "Keep its result in a buffer")


class _Tracer:
    def __init__(
        self,
        call: CallInputs,
        guards: Sequence[TensorGuard],
        names: Sequence[str],
        eager_run: EagerRun,
        build_cache: BuildCache,
        transformed: bool,
    ) -> None:
        self.call, self.guards, self.names, self.eager_run = call, list(guards), names, eager_run
        self.build_cache, self.transformed = build_cache, transformed
        # vmap must see ops that it has rules for, so there the engine's decompositions come later.
        self.recorder = Recorder({} if transformed else build_cache.engine.decompositions())
        self.examples: dict[str, int] = {}

    def run(self, free: Dimensions | None) -> GuardedTrace:
        call, recorder = self.call, self.recorder
        leaves = [self._leaf(place, free or ()) for place in range(len(self.guards))]
        in_state = len(call.state.tensors)
        moving = [n for n, guard in enumerate(self.guards) if n >= in_state or guard.requires_grad]
        real_values = RealValues(
            recorder, dict(enumerate(self.eager_run.inputs)), moving, self.examples, free is not None
        )
        recorder.real_values = real_values
        with recorder.recording():
            with torch.enable_grad():
                fakes = [
                    x if guard.is_leaf else x.clone() for x, guard in zip(leaves, self.guards, strict=True)
                ]
            histories = [fake.grad_fn for fake in fakes]
            recorder.stand_ins.update(zip(map(id, call.tensors), fakes, strict=True))
            with torchscript.interpreted() if free else nullcontext(), optimisers_unbatched():
                called = call_with_tensors(call, fakes, Interceptor(fakes, call.grads is not None))
        recorder.real_values = None
        for tensor in call.tensors:
            del recorder.stand_ins[id(tensor)]
        self._refuse_escapes(leaves, fakes)

        outputs, writes = list(called.outputs), []
        for place, fake in enumerate(fakes):
            if recorder.binding(fake).memory.written:
                writes.append(Write(place, len(outputs), tracked=fake.grad_fn is not histories[place]))
                outputs.append(fake if writes[-1].tracked else recorder.detached(fake))
        orders = list(map(order_of, outputs))
        numbers = [recorder.value(output).number for output in outputs]
        conditions = []
        for number, (expected, line) in recorder.found.conditions.items():
            conditions.append(Condition(len(outputs), expected, line))
            outputs.append(recorder.joint_graph.values[number].fake)
            numbers.append(number)
            orders.append(None)
        sources = [GradLeaf(leaf, place, int(place >= in_state)) for place, leaf in enumerate(leaves)]
        drawn = [value.number for value in recorder.joint_graph.drawn]
        traced = TracedGraph(list(real_values.real), sources, outputs, numbers, drawn, orders)
        differentiated = sorted(self._differentiated(leaves))

        scene = partial(_scene, call.state.holders, called.left)
        deriver = Deriver(recorder, self.build_cache, self.examples, scene, self.transformed)
        backward = deriver.default_backward(traced)
        verify(deriver, traced, backward, called, writes, self.eager_run, real_values.known(), self.names)
        function = deriver.cut(traced)
        self.build_cache.stats.in_torch.update(
            step.op for part in real_values.prologues for step in part.program.steps
        )
        function.aliases = [] if self.transformed else self._aliases(called.outputs, fakes, writes)
        flips = [n for n, guard in enumerate(self.guards) if leaves[n].requires_grad != guard.requires_grad]
        flips = [n for n in flips if leaves[n].is_leaf and not self.transformed]
        deriver.sizes.holds = deriver.sizes.at_first = deriver.holds()
        return GuardedTrace(
            function,
            called.effects,
            self.guards,
            deriver.sizes,
            writes,
            conditions,
            thawed=[n for n in flips if leaves[n].requires_grad],
            frozen=[n for n in flips if not leaves[n].requires_grad],
            preserved=[write.input for write in writes if backward and write.input in function.feed],
            addressed=[n for n, fake in enumerate(fakes) if recorder.binding(fake).memory.addressed],
            differentiated=differentiated,
            prologues=real_values.prologues,
            names=self.names,
        )

    def _leaf(self, place: int, free: Dimensions) -> Tensor:
        guard, real = self.guards[place], self.call.tensors[place]
        shape: list[Any] = list(guard.shape)
        symbols = list(shape)
        for dim, size in enumerate(symbols):
            if (place, dim) in free and size > 1:
                shape[dim] = compat.new_size(self.recorder.mode, f"{self.names[place]}.shape[{dim}]", size)
                symbols[dim] = Size(symbol_of(shape[dim]))
                self.examples[repr(symbols[dim])] = size
        self.guards[place] = replace(guard, shape=tuple(symbols))
        fake = self.recorder.new_input(shape, guard.order, real).requires_grad_(guard.requires_grad)
        if isinstance(real, nn.Parameter):
            compat.mark_as_parameter(fake)
        return fake

    def _refuse_escapes(self, leaves: Sequence[Tensor], fakes: Sequence[Tensor]) -> None:
        for name, leaf, fake in zip(self.names, leaves, fakes, strict=True):
            if leaf is not fake and (leaf.grad is not None or fake.is_leaf):
                cause = f"it runs backward() or detach_() on {name}, which was computed outside"
                raise refusal(cause, "Compute it inside the compiled function, or pass it detached")
        for number, real in self.recorder.found.constants.items():
            if self.recorder.binding(self.recorder.stand_ins[id(real)]).memory.value.number != number:
                cause = "it changes a tensor that gradgauge cannot reach from the function"
                raise refusal(cause, "Pass that tensor as an argument, or keep it on a module")

    def _differentiated(self, leaves: Sequence[Tensor]) -> set[int]:
        if not self.recorder.found.differentiates:
            return set()
        return {n for n, leaf in enumerate(leaves) if leaf.requires_grad or self.guards[n].requires_grad}

    def _aliases(
        self, outputs: Sequence[Tensor], fakes: Sequence[Tensor], writes: Sequence[Write]
    ) -> list[Alias]:
        binding = self.recorder.binding
        owners = {
            binding(y).memory: (y, True, n)
            for n, y in reversed(list(enumerate(outputs)))
            if _owns(binding(y), y)
        }
        owners.update({binding(fake).memory: (fake, False, n) for n, fake in enumerate(fakes)})
        owners.update({binding(fakes[w.input]).memory: (fakes[w.input], True, w.output) for w in writes})
        aliases = []
        for place, output in enumerate(outputs):
            owner, of_output, base = owners.get(binding(output).memory, (output, True, place))
            if (
                owner is not output
                and owner.dtype == output.dtype
                and not (output.is_conj() or output.is_neg())
            ):
                offset = frozen(output.storage_offset() - owner.storage_offset())
                geometry = (list(map(frozen, output.shape)), list(map(frozen, output.stride())), offset)
                aliases.append(Alias(place, of_output, base, geometry))
        return aliases


def _owns(binding: Any, tensor: Tensor) -> bool:
    """Whether a tensor is its whole memory, with no gaps."""
    shape, strides = (list(map(example_of, part)) for part in (tensor.shape, tensor.stride()))
    dense = dense_strides(shape, order_of(tensor))
    return not binding.views and all(n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=True))
