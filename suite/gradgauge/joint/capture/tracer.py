"""Tracing a call: the function runs once on fake tensors, and the result is checked against eager."""

import contextvars
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from gradgauge.base import compat
from gradgauge.base.compat import symbol_of
from gradgauge.base.objects import holders
from gradgauge.base.objects.generators import unshared
from gradgauge.base.objects.swapping import differ
from gradgauge.engines import find_engine
from gradgauge.engines.symbols import Size, all_of, frozen
from gradgauge.errors import Unfit
from gradgauge.joint.autograd.derive import Deriver, GradLeaf, TracedGraph, edges_of, under
from gradgauge.joint.autograd.executable import BuildCache
from gradgauge.joint.capture import aliasing, torchscript
from gradgauge.joint.capture.aliasing import Lineage
from gradgauge.joint.capture.backward_reads import state_read
from gradgauge.joint.capture.eager_run import EagerRun, Mismatch, not_a_leaf, run_in_eager
from gradgauge.joint.capture.observing import Observer
from gradgauge.joint.capture.output_spec import GraphOutput, parts_of
from gradgauge.joint.capture.substitute import (
    CallEffects,
    CallInputs,
    CallResult,
    PythonState,
    StandIns,
    call_with_tensors,
    substituting,
)
from gradgauge.joint.capture.trace import (
    Condition,
    Edit,
    GuardedTrace,
    HookedModule,
    TensorGuard,
    Write,
)
from gradgauge.joint.capture.verifying import Verifier
from gradgauge.joint.ir.lines import Refusal, SourceLine, Stopped, as_refusal, located, naming, refusal
from gradgauge.joint.ir.prologue import EagerPrologue
from gradgauge.joint.ir.sizes import order_of
from gradgauge.joint.record.conversions import noted_comparisons, symbolic_conversions
from gradgauge.joint.record.data_dependent import RealValues
from gradgauge.joint.record.interception import Interceptor, optimisers_unbatched
from gradgauge.joint.record.numbers import Number
from gradgauge.joint.record.recorder import Recorder
from gradgauge.joint.rewrites.hessians import HessianRewriter
from gradgauge.joint.rewrites.plan import Plan

Dimensions = Collection[tuple[int, int]]
_NEW_LEAVES = 2  # the group of sources after the state's and the arguments'
_CHANGES_BY_ITSELF = "Look for state that changes by itself, such as a clock, and pass its value in"
_OR_A_DECOMPOSITION = ". If engine='eager' takes the call, this engine decomposes that op wrongly"


@dataclass(frozen=True)
class TraceJob:
    """A call to trace.

    Attributes:
        names: Those of the tensors. `numbers` has those of the changing numbers.
        free: The dimensions to keep symbolic, if the function allows it. None fixes all sizes.
        integers: As for `RealValues`.
        review: Sees each eager run, and raises if the call must first be looked at in another way.
        rewrites: Whether to look for derivatives that can be had with less work.
    """

    call: CallInputs
    guards: Sequence[TensorGuard]
    names: Sequence[str]
    numbers: dict[str, str]
    free: Dimensions | None
    integers: bool | None
    stand_ins: StandIns
    observer: Observer
    review: Callable[[EagerRun], None]
    rewrites: bool


class _Rewritable(Exception):
    """The function takes derivatives for which its one argument is a better plan."""


class _UntraceableHooks(Exception):
    """The backward could not be traced, and it has hooks that could run outside the graph."""


def trace(job: TraceJob, build_cache: BuildCache) -> GuardedTrace:
    transformed = compat.transforms_active() or compat.in_forward_mode()
    build_cache.context = contextvars.copy_context()
    with compat.isolated(), unshared(), naming(job.call.state.submodules()):
        try:
            with suppress(_UntraceableHooks):
                return _best_trace(job, build_cache, transformed, defers_hooks=False)
            return _best_trace(job, build_cache, transformed, defers_hooks=True)
        except Stopped as stopped:
            raise stopped.args[0] from None
        except Unfit as error:
            raise as_refusal(error) from None
        finally:
            job.observer.in_backward.clear()


def _best_trace(
    job: TraceJob, build_cache: BuildCache, transformed: bool, defers_hooks: bool
) -> GuardedTrace:
    """As much is kept symbolic as the function allows: numbers and sizes, sizes alone, or nothing."""

    def attempt(
        free: Dimensions | None, with_numbers: bool, as_sizes: Collection[str] = (), job: TraceJob = job
    ) -> Any:
        """A trace, or why there is none. An error of the eager run is the function's own, and is raised."""
        eager_run = run_in_eager(job.call, job.guards, job.stand_ins, defers_hooks, job.observer.listening)
        job.observer.in_backward.clear()  # of a gradient that the function takes itself
        job.review(eager_run)
        once = _starts_an_optimiser(job.call, eager_run.called)
        builds = BuildCache(find_engine("eager")) if once else build_cache
        tracer = partial(_Tracer, job, eager_run, builds, transformed, defers_hooks, as_sizes)
        try:
            traced = tracer().run(free, with_numbers)
        except _Rewritable as rewritable:
            try:
                traced = tracer().run(free, with_numbers, *rewritable.args)
            except Exception:
                return attempt(free, with_numbers, as_sizes, replace(job, rewrites=False))
        except _UntraceableHooks:
            raise
        except Mismatch as mismatch:
            remedy = _CHANGES_BY_ITSELF + _OR_A_DECOMPOSITION * bool(builds.decompositions())
            return refusal(f"its trace differs from eager: {mismatch}", remedy, mismatch.line)
        except Exception as error:
            return error
        job.review(eager_run)  # the backward has run too by now
        return traced

    ways = [(job.free, True), (job.free, False), (None, True), (None, False)]
    for free, with_numbers in ways[2 * (job.free is None) :]:
        if job.free is not None and free is None and with_numbers and not job.numbers:
            continue
        if isinstance(made := attempt(free, with_numbers), GuardedTrace):
            fixed = _fixed_integers(job.call, made) if free is not None and with_numbers else ()
            better = fixed and attempt(free, True, fixed)
            return better if isinstance(better, GuardedTrace) else made
    raise as_refusal(made) from (made.__cause__ if isinstance(made, Refusal) else made)


def _fixed_integers(call: CallInputs, traced: GuardedTrace) -> set[str]:
    """The changing integers whose value was taken, as `torch.Size` does of all but a symbolic size."""
    fixing = " ".join(guard for guard in traced.number_guards if guard.startswith("repr("))
    return {name for name in re.findall(r"\bn\d+\b", fixing) if type(call.numbers()[name]) is int}


def _starts_an_optimiser(call: CallInputs, called: CallResult) -> bool:
    """Such a call never comes again, so building its graph would be a waste."""
    optimisers = [
        x for x in (*call.state.objects, *call.arguments.objects) if isinstance(x, torch.optim.Optimizer)
    ]
    changed = {id(call.holders[place]) for place, _ in called.effects.stores}
    return any(not optimiser.state and id(optimiser.state) in changed for optimiser in optimisers)


@contextmanager
def _as_the_forward_left_it(
    python_state: PythonState, called: CallResult, fakes: Sequence[Tensor]
) -> Iterator[None]:
    def state() -> list[holders.Items]:
        attributes = [x for fake in fakes for x in vars(fake).items() if not compat.is_fake_attribute(x[0])]
        return [*map(holders.items, python_state.places), attributes, holders.items(called.blind_writes)]

    with python_state.showing(called.left), substituting():
        before = state()
        yield
        if any(map(differ, state(), before)):
            raise refusal("a hook or custom backward stores into Python state", "Keep its result in a buffer")


class _Tracer:
    def __init__(
        self,
        job: TraceJob,
        eager_run: EagerRun,
        build_cache: BuildCache,
        transformed: bool,
        defers_hooks: bool,
        as_sizes: Collection[str],
    ) -> None:
        self.job, self.call, self.names, self.guards = job, job.call.unshared(), job.names, list(job.guards)
        self.eager_run, self.build_cache = eager_run, build_cache
        self.transformed, self.defers_hooks, self.as_sizes = transformed, defers_hooks, as_sizes
        # vmap must see ops that it has rules for, so there the engine's decompositions come later.
        self.recorder = Recorder({} if transformed else build_cache.decompositions())
        self.examples: dict[str, Any] = job.call.numbers()
        self.differentiated: set[int] = set()
        self.reaching: set[int] = set()
        self.finite: int | None = None

    def run(self, free: Dimensions | None, with_numbers: bool, plan: Plan | None = None) -> GuardedTrace:
        call, recorder = self.call, self.recorder
        leaves = [self._leaf(place, free or ()) for place in range(len(self.guards))]
        in_state = len(call.state.tensors)
        moving = [n for n, guard in enumerate(self.guards) if n >= in_state or guard.requires_grad]
        integers = free is not None and with_numbers and self.job.integers
        real = dict(enumerate(self.eager_run.inputs))
        real_values = RealValues(
            recorder, real, moving, self.eager_run.written(), self.examples, free is not None, integers
        )
        recorder.real_values = real_values
        with recorder.recording():
            fakes = [
                x if guard.is_leaf else not_a_leaf(x, guard)
                for x, guard in zip(leaves, self.guards, strict=True)
            ]
            histories = [fake.grad_fn for fake in fakes]
            rewrites = self.job.rewrites and not self.transformed
            kind = partial(HessianRewriter, recorder, plan) if rewrites else Interceptor
            function_mode = kind(fakes, call.grads is not None, self.defers_hooks)
            called = self._call(leaves, fakes, function_mode, bool(free), with_numbers)
            if isinstance(function_mode, HessianRewriter) and plan:
                self.finite = function_mode.require_finite([*called.outputs, *fakes])
            elif isinstance(function_mode, HessianRewriter) and (
                better := function_mode.better_plan([*called.outputs, *fakes])
            ):
                raise _Rewritable(better)
        recorder.real_values = None
        self._note_asked_gradients(leaves, fakes, function_mode)
        self._refuse_escapes(leaves, fakes, called.effects, len(function_mode.hooks.moved))

        outputs, writes = list(called.outputs), []
        for place, fake in enumerate(fakes):
            if recorder.binding(fake).memory.written:
                writes.append(Write(place, len(outputs), tracked=fake.grad_fn is not histories[place]))
                outputs.append(fake if writes[-1].tracked else recorder.detached(fake))
        seeded = [place for place, output in enumerate(outputs) if output.requires_grad]
        if not self.transformed:
            hooked = [tensor for tensor, _ in function_mode.hooks.tensor_hooks()]
            outputs += aliasing.shared_bases(recorder, called.outputs, fakes, hooked)
        views = (
            []
            if self.transformed
            else aliasing.views(recorder, outputs, fakes, function_mode.hooks.in_graph())
        )
        viewed = {view.place for view in views}
        lineage = Lineage.of([] if self.transformed else outputs, function_mode.hooks.edges())
        stages = lineage.stages([place for place in lineage.edges if place not in viewed])
        new_leaves = (
            [] if self.transformed else [n for n, y in enumerate(outputs) if y.requires_grad and y.is_leaf]
        )
        kept = {
            place: recorder.new_number()
            for place in (*new_leaves, *sorted({n for x in stages for n in x.ancestors}))
        }
        tapped = {
            part.place for part in parts_of(called.effects.module_calls) if isinstance(part, GraphOutput)
        }
        sources = [GradLeaf(leaf, place, int(place >= in_state)) for place, leaf in enumerate(leaves)]
        sources += [
            GradLeaf(outputs[n], number, _NEW_LEAVES, lineage.edges.get(n), n in tapped)
            for n, number in kept.items()
        ]
        unviewed = {place: y for place, y in enumerate(outputs) if place not in viewed}
        aliases = aliasing.aliases(recorder, unviewed, fakes, {write.input: write.output for write in writes})

        traced, conditions = self._graph(list(real_values.real), sources, outputs, kept)
        python_state = partial(_as_the_forward_left_it, call.python_state(), called, fakes)
        deriver = Deriver(
            recorder,
            self.build_cache,
            self.examples,
            python_state,
            self.transformed,
            function_mode.hooks.moved,
        )
        backward = self._checked_backward(deriver, traced, seeded, function_mode, free is not None)
        verifier = Verifier(
            recorder,
            traced,
            backward,
            seeded,
            called.effects,
            writes,
            fakes,
            self.names,
            self.job.stand_ins.allowed,
            self.defers_hooks,
        )
        verifier.verify(self.eager_run, list(real_values.real.values()), self.examples)
        ran = self.job.observer.in_backward
        with self.eager_run.python_state():
            backward_reads = state_read(self.eager_run.call, ran) if ran else None
        deriver.python_backward = bool(ran)
        deriver.read_holders = {x.holder: call.holders[x.holder] for x in backward_reads or ()}
        read = recorder.joint_graph.ancestry(backward.numbers) if backward else set()
        deriver.results = {n: edge for n, edge in lineage.edges.items() if traced.numbers[n] in read}
        function = deriver.cut(traced)
        function.aliases = [] if self.transformed else aliases
        function.stages, function.leaves = (stages, new_leaves) if kept else ((), ())
        self.build_cache.stats.in_torch.update(
            step.op for x in real_values.prologues if isinstance(x, EagerPrologue) for step in x.program.steps
        )
        self.build_cache.stats.rewrites.update(plan.names if plan else ())
        flips = [n for n, guard in enumerate(self.guards) if leaves[n].requires_grad != guard.requires_grad]
        flips = [n for n in flips if leaves[n].is_leaf and not self.transformed]
        for place, fake in enumerate(fakes):
            is_changed = place in flips or recorder.binding(fake).memory.written
            if not (is_changed or call.grads is not None or id(fake) in function_mode.asked_for_history):
                self.guards[place] = replace(self.guards[place], is_leaf=None)
        deriver.sizes.holds = deriver.sizes.at_first = deriver.holds()
        stores = tuple(store for store in called.effects.stores if store[0] not in called.unchanged)
        edits: list[tuple[float, Edit]] = [(lineage.rank(view.place), view) for view in views]
        edits += [(lineage.rank(write.output), write) for write in writes if write.output in kept]
        return GuardedTrace(
            function,
            replace(called.effects, stores=stores),
            self.guards,
            deriver.sizes,
            writes,
            conditions,
            thawed=[n for n in flips if leaves[n].requires_grad],
            frozen=[n for n in flips if not leaves[n].requires_grad],
            preserved=[x.input for x in writes if (backward or function.stages) and x.input in function.feed],
            addressed=[n for n, fake in enumerate(fakes) if recorder.binding(fake).memory.addressed],
            differentiated=sorted(self.differentiated),
            prologues=real_values.prologues,
            names=self.names,
            reaching=sorted(self.reaching),
            edits=sorted([*edits, *_hooked_modules(called.effects, lineage)], key=lambda edit: edit[0]),
            numbers=self.job.numbers,
            number_guards=recorder.found.guards,
            layout_matters=[*(x.input for x in writes), *(x.base for x in views if not x.of_output)],
            holds_op_by_op=self._holds_op_by_op(),
            not_forward=self._not_forward(function_mode),
            asks_about_autograd=self.transformed
            and (function_mode.asked_about_autograd or self.job.observer.asks_for_grad_mode),
            fixed_at=self._fixed_at(),
            check=verifier,
            backward_reads=backward_reads,
            saved_results=list(deriver.results),
            hooked_then_written=[
                x.input for x in writes if function_mode.hooks.may_miss_a_write(fakes[x.input], x.tracked)
            ],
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
        fake = self.recorder.new_input(shape, guard.order, real)
        fake = self.recorder.with_gaps(fake, guard.gaps) if guard.gaps else fake
        if isinstance(real, nn.Parameter):
            compat.mark_as_parameter(fake)
        return fake.requires_grad_(guard.requires_grad)

    def _call(
        self,
        leaves: Sequence[Tensor],
        fakes: Sequence[Tensor],
        function_mode: Interceptor,
        symbolic: bool,
        with_numbers: bool,
    ) -> CallResult:
        call, recorder = self.call, self.recorder
        numbers = {name: Number(recorder, name, value) for name, value in call.numbers().items()}
        if not with_numbers:
            numbers = {name: number.fixed() for name, number in numbers.items()}
        numbers |= {name: recorder.size(name, numbers[name].value) for name in sorted(self.as_sizes)}
        with ExitStack() as stack:
            for real, fake in zip(call.tensors, fakes, strict=True):
                recorder.stand_ins[id(real)] = fake
                stack.callback(recorder.stand_ins.pop, id(real))
            for place, fake in enumerate(fakes):
                if fake.requires_grad:
                    stack.enter_context(
                        fake.register_hook(partial(self._note_gradient, place, leaves, function_mode))
                    )
            stack.enter_context(optimisers_unbatched())
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")  # the eager run has given the real ones
            stack.enter_context(noted_comparisons(recorder))
            stack.enter_context(compat.noting_size_guards(recorder.mode, recorder.size_guard))
            if symbolic:
                stack.enter_context(torchscript.interpreted())
            scopes = [(call.own(scope), names) for scope, names in self.job.observer.scopes() if with_numbers]
            around = symbolic_conversions(recorder, scopes)
            called = call_with_tensors(call, fakes, function_mode, self.job.stand_ins, numbers, around)
        if any(type(frozen(numbers[name])) is not Size for name in self.as_sizes):
            raise Mismatch("Python needs the value of a symbolic size too")
        return called

    def _note_gradient(
        self, place: int, leaves: Sequence[Tensor], function_mode: Interceptor, _: Any
    ) -> None:
        """The function itself is differentiating in this input."""
        if function_mode.is_rewriting:
            return
        self.differentiated.add(place)
        reached = (
            None
            if function_mode.differentiating is None
            else under(edges_of(function_mode.differentiating))[0]
        )
        self.reaching.update(n for n, leaf in enumerate(leaves) if reached is None or id(leaf) in reached)

    def _note_asked_gradients(
        self, leaves: Sequence[Tensor], fakes: Sequence[Tensor], function_mode: Interceptor
    ) -> None:
        """`grad(u, t, allow_unused=True)` reaches no `t` here, but does if the caller made `u` from it."""
        for outputs, targets in function_mode.asked_gradients:
            tensors = [compat.layers(x)[-1] for x in targets if isinstance(x, Tensor)]
            if not all(isinstance(x, compat.FakeTensor) for x in tensors):
                cause = "it differentiates in a tensor that gradgauge cannot reach from the function"
                raise refusal(cause, "Pass that tensor as an argument")
            if places := [n for n, fake in enumerate(fakes) if any(fake is x for x in targets)]:
                reached = under(edges_of(outputs))[0]
                self.differentiated.update(places)
                self.reaching.update(n for n, leaf in enumerate(leaves) if id(leaf) in reached)

    def _graph(
        self, inputs: list[int], sources: list[GradLeaf], results: Sequence[Tensor], kept: dict[int, int]
    ) -> tuple[TracedGraph, list[Condition]]:
        recorder, outputs, conditions = self.recorder, list(results), []
        orders = list(map(order_of, outputs))
        numbers = [recorder.value(output).number for output in outputs]
        for number, (expected, line) in recorder.found.conditions.items():
            conditions.append(Condition(len(outputs), expected, line, of_rewrite=number == self.finite))
            outputs.append(recorder.joint_graph.values[number].fake)
            numbers.append(number)
            orders.append(None)
        drawn = [value.number for value in recorder.joint_graph.drawn]
        return TracedGraph(inputs, sources, outputs, numbers, drawn, orders, kept=kept), conditions

    def _checked_backward(
        self,
        deriver: Deriver,
        traced: TracedGraph,
        seeded: Sequence[int],
        function_mode: Interceptor,
        symbolic: bool,
    ) -> TracedGraph | None:
        """The backward of the outputs that eager has too. If eager has none, whoever asks will hear why."""
        if not (traced.groups() and seeded):
            return None
        cotangents = tuple(False if place in seeded else None for place in range(len(traced.outputs)))
        can_defer = not (self.defers_hooks or self.transformed or self.recorder.found.differentiates)
        try:
            return deriver.backward(traced, traced.default_request()._replace(cotangents=cotangents))
        except Exception as error:
            if symbolic and "symbolic sizes" in str(error):
                raise  # the call is then traced with fixed sizes
            if can_defer and (function_mode.hooks.traced or function_mode.hooks.has_module_hooks):
                raise _UntraceableHooks from None
            if self._eager_has_backward():
                raise
        return None

    def _eager_has_backward(self) -> bool:
        eager = self.eager_run
        outputs = [y for y in (*eager.called.outputs, *eager.copies) if y.grad_fn]
        try:
            eager.gradients(outputs, [x for x in eager.leaves if x.requires_grad])
        except RuntimeError:
            return False
        return True

    def _refuse_escapes(
        self, leaves: Sequence[Tensor], fakes: Sequence[Tensor], effects: CallEffects, moved_hooks: int
    ) -> None:
        for name, leaf, fake in zip(self.names, leaves, fakes, strict=True):
            if leaf is not fake and (leaf.grad is not None or fake.is_leaf):
                cause = f"it runs backward() or detach_() on {name}, which was computed outside"
                raise refusal(cause, "Compute it inside the compiled function, or pass it detached")
        for number, real in self.recorder.found.constants.items():
            stand_in = self.recorder.stand_ins.get(id(real))
            if stand_in is not None and self.recorder.binding(stand_in).memory.value.number != number:
                cause = "it changes a tensor that gradgauge cannot reach from the function"
                raise refusal(cause, "Pass that tensor as an argument, or keep it on a module")
        unrun = len(effects.hooks) > moved_hooks and self.recorder.found.differentiates
        if unrun or (effects.hooks and self.transformed):
            cause = "it calls retain_grad or hooks an input, and also runs autograd itself or is transformed"
            raise refusal(cause, "Do that outside the compiled function")

    def _holds_op_by_op(self) -> str:
        found = self.recorder.found
        equalities = [fact for fact in compat.assumptions(self.recorder.mode) if isinstance(fact, sympy.Eq)]
        return " and ".join([all_of(equalities), *found.comparisons, *found.guards])

    def _fixed_at(self) -> dict[str, SourceLine]:
        lines = self.recorder.found.size_guards
        return {
            name: lines[symbol]
            for name, guard in zip(self.names, self.guards, strict=True)
            for symbol in map(repr, guard.shape)
            if symbol in lines
        }

    def _not_forward(self, function_mode: Interceptor) -> str:
        if untracked := self.recorder.found.untracked:
            return f"it has a custom Function or runs ops under no_grad{located(untracked[0])}"
        for op, line in self.recorder.found.own_jvps.items():
            return f"the forward mode of {op} does not follow from its backward{located(line)}"
        return "it has backward hooks" if function_mode.hooks.traced else ""


def _hooked_modules(effects: CallEffects, lineage: Lineage) -> Iterator[tuple[float, Edit]]:
    for number, template in enumerate(effects.module_calls):
        for side in (1, 2):
            parts = parts_of(template.parts[side])  # type: ignore[attr-defined]
            ranks = [lineage.rank(part.place) for part in parts if isinstance(part, GraphOutput)]
            yield max(ranks, default=0), HookedModule(number, side)
