"""Tracing a call: the function runs once on fake tensors, and the result is checked against eager."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import sympy
from torch import Tensor, nn

from gradgauge.base import compat
from gradgauge.base.compat import symbol_of
from gradgauge.base.objects import holders
from gradgauge.base.objects.graph import leaves_under
from gradgauge.base.objects.swapping import differ
from gradgauge.engines.symbols import Size, all_of, frozen
from gradgauge.errors import summarise
from gradgauge.joint.autograd.derive import Deriver, GradLeaf, TracedGraph
from gradgauge.joint.autograd.executable import BuildCache
from gradgauge.joint.call import CallInputs, PythonState
from gradgauge.joint.capture import torchscript
from gradgauge.joint.capture.backward_reads import state_read
from gradgauge.joint.capture.caches import beyond, memos_among
from gradgauge.joint.capture.eager_run import EagerRun, Mismatch, not_a_leaf
from gradgauge.joint.capture.observing import Observer
from gradgauge.joint.capture.substitute import CallResult, StandIns, call_with_tensors, substituting
from gradgauge.joint.capture.verifying import Verifier
from gradgauge.joint.epilogue.actions import GuardBackward
from gradgauge.joint.epilogue.plan import Boundary, Input, boundary_of, in_order, outputs_in
from gradgauge.joint.guards import Condition, Guards
from gradgauge.joint.guards.ambient import AmbientGuard
from gradgauge.joint.guards.inputs import Independent, OutsideInferenceMode, PlainStrides, TrueRequiresGrad
from gradgauge.joint.guards.state import StateGuard
from gradgauge.joint.guards.tensors import TensorGuard
from gradgauge.joint.ir.lines import Refusal, SourceLine, located, refusal
from gradgauge.joint.ir.prologue import EagerPrologue
from gradgauge.joint.ir.sizes import order_of
from gradgauge.joint.record.conversions import noted_comparisons, symbolic_conversions
from gradgauge.joint.record.data_dependent import RealValues
from gradgauge.joint.record.handlers import handler_in_backward
from gradgauge.joint.record.interception import Interceptor, optimisers_unbatched
from gradgauge.joint.record.keys import as_in_eager
from gradgauge.joint.record.numbers import Number
from gradgauge.joint.record.recorder import Recorder
from gradgauge.joint.rewrites.hessians import HessianRewriter
from gradgauge.joint.rewrites.plan import Plan
from gradgauge.joint.trace import Prologue, Trace

Dimensions = Collection[tuple[int, int]]
Expected = dict[int, tuple[Any, SourceLine | None]]
"""By its number, what a value must be, and the line that says so."""
_NEW_LEAVES = 2  # the group of sources after the state's and the arguments'


@dataclass(frozen=True)
class TraceJob:
    """A call to trace.

    Attributes:
        names: Those of the tensors. `numbers` has those of the changing numbers.
        free: The dimensions to keep symbolic, if the function allows it. None fixes all sizes.
        integers: As for `RealValues`.
        review: Sees each eager run, and raises if the call must first be looked at in another way.
        rewrites: Whether to look for derivatives that can be had with less work.
        writes_arrays: Whether the function may write to its NumPy arrays.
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
    writes_arrays: bool = False


class Rewritable(Exception):
    """The function takes derivatives for which its one argument is a better plan."""


class UntraceableHooks(Exception):
    """The backward could not be traced, and it has hooks that could run outside the graph."""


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


class Tracer:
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
        self.recorder = Recorder({} if transformed else build_cache.decompositions(), build_cache.asserts)
        self.examples: dict[str, Any] = job.call.numbers()
        self.differentiated: set[int] = set()
        self.reaching: set[int] = set()
        self.finite: int | None = None
        self.has_full_backward = True
        self.not_forward: Callable[[], str] = str

    def run(self, free: Dimensions | None, with_numbers: bool, plan: Plan | None = None) -> Trace:
        call, recorder, stats = self.call, self.recorder, self.build_cache.stats
        leaves = [self._leaf(place, free or ()) for place in range(len(self.guards))]
        real_values = self._real_values(free is not None, with_numbers)
        inputs, function_mode, called = self._record(leaves, real_values, bool(free), with_numbers, plan)
        fakes, hooks = [x.fake for x in inputs], function_mode.hooks
        self._note_asked_gradients(leaves, fakes, function_mode)
        boundary = boundary_of(recorder, inputs, called.outputs, called.effects, hooks, self.transformed)

        failures = self._failures(function_mode, real_values)
        traced, conditions, checks = self._graph(list(real_values.real), leaves, boundary, called, failures)
        python_state = partial(_as_the_forward_left_it, call.python_state(), called, fakes)
        deriver = Deriver(
            recorder, self.build_cache, self.examples, python_state, self.transformed, hooks.moved
        )
        can_defer = bool(hooks.traced or hooks.has_module_hooks) and not (
            self.defers_hooks or self.transformed or recorder.found.differentiates
        )
        backward = self._checked_backward(deriver, traced, boundary, can_defer, free is not None)
        verifier = Verifier(
            recorder,
            traced,
            backward,
            boundary,
            called.effects,
            inputs,
            self.job.stand_ins.allowed,
            self.defers_hooks,
        )
        verifier.verify(self.eager_run, list(real_values.real.values()), self.examples)
        if refused := handler_in_backward(code for code, *_ in self.job.observer.in_backward):
            raise UntraceableHooks if can_defer else refused
        guard_backward = self._guard_backward(deriver, traced, backward, boundary)
        graph = deriver.cut(traced)
        graph.aliases, graph.stages, graph.leaves = boundary.aliases, boundary.stages, boundary.leaves
        deriver.sizes.holds = deriver.sizes.at_first = deriver.holds()
        steps = real_values.prologues
        stats.in_torch.update(
            step.op for x in steps if isinstance(x, EagerPrologue) for step in x.program.steps
        )
        stats.rewrites.update(plan.names if plan else ())

        pairs = enumerate(zip(leaves, self.guards, strict=True)) if not self.transformed else ()
        flips = [
            n for n, (leaf, guard) in pairs if leaf.requires_grad != guard.requires_grad and leaf.is_leaf
        ]
        thawed, frozen = ([n for n in flips if leaves[n].requires_grad is flag] for flag in (True, False))
        written = [write.input for write in boundary.writes]
        preserved = [place for place in written if (backward or graph.stages) and place in graph.feed]
        stores = tuple(store for store in called.effects.stores if store[0] not in called.unchanged)
        effects = replace(called.effects, stores=stores)
        epilogue = in_order(
            boundary.writes, graph.stages, boundary.ranked(effects), frozen, effects, guard_backward
        )
        guards = self._guards(fakes, {*flips, *written}, function_mode, boundary, deriver, conditions)
        guards.checks = checks
        self.not_forward = partial(self._not_forward, deriver, traced, bool(hooks.traced))
        return Trace(guards, Prologue(thawed, preserved, steps), graph, tuple(epilogue), verifier)

    def _real_values(self, symbolic: bool, with_numbers: bool) -> RealValues:
        in_state, eager = len(self.call.state.tensors), self.eager_run
        moving = [n for n, guard in enumerate(self.guards) if n >= in_state or guard.requires_grad]
        integers = symbolic and with_numbers and self.job.integers
        real = dict(enumerate(eager.inputs))
        return RealValues(self.recorder, real, moving, eager.written(), self.examples, symbolic, integers)

    def _record(
        self,
        leaves: Sequence[Tensor],
        real_values: RealValues,
        symbolic: bool,
        with_numbers: bool,
        plan: Plan | None,
    ) -> tuple[list[Input], Interceptor, CallResult]:
        """Run the function on fake tensors."""
        recorder = self.recorder
        recorder.real_values = real_values
        with recorder.recording():
            pairs = zip(leaves, self.guards, strict=True)
            fakes = [x if guard.is_leaf else not_a_leaf(x, guard) for x, guard in pairs]
            inputs = list(map(Input, self.names, leaves, fakes, [fake.grad_fn for fake in fakes]))
            rewrites = self.job.rewrites and not self.transformed
            kind = partial(HessianRewriter, recorder, plan) if rewrites else Interceptor
            function_mode = kind(fakes, self.call.grads is not None, self.defers_hooks)
            called = self._call(leaves, fakes, function_mode, symbolic, with_numbers)
            if isinstance(function_mode, HessianRewriter):
                if plan:
                    self.finite = function_mode.require_finite([*called.outputs, *fakes])
                elif better := function_mode.better_plan([*called.outputs, *fakes]):
                    raise Rewritable(better)
        recorder.real_values = None
        return inputs, function_mode, called

    def _failures(self, function_mode: Interceptor, real: RealValues) -> Expected:
        """The values that say where a float from `.item()` would not act as its tensor does."""
        if function_mode.gave_a_number and self.job.observer.asks_for_class():
            raise refusal("it asks for a class, and holds a float from .item()", "Use isinstance")
        failures: Expected = {}
        for fails, line in function_mode.failures:
            value = self.recorder.value(compat.layers(fails)[-1])
            if real.number(value):
                cause = "Python raises or gives a complex number for its arithmetic on .item()"
                raise refusal(cause, "Keep that a tensor", line)
            failures[value.number] = False, line
        return failures

    def _guard_backward(
        self, deriver: Deriver, traced: TracedGraph, backward: TracedGraph | None, boundary: Boundary
    ) -> GuardBackward | None:
        """Tell the deriver what the backward reads that the caller can change or hook, and guard that."""
        ran, edges = self.job.observer.in_backward, boundary.lineage.edges
        with self.eager_run.python_state():
            reads = state_read(self.eager_run.call, ran) if ran else []
        deriver.python_backward = bool(ran)
        deriver.read_holders = {x.holder: self.call.holders[x.holder] for x in reads}
        read = self.recorder.joint_graph.ancestry(backward.numbers) if backward else set()
        read = read if self.has_full_backward else set(traced.numbers)
        deriver.results = {place: edge for place, edge in edges.items() if traced.numbers[place] in read}
        return GuardBackward(reads, list(deriver.results)) if ran or deriver.results else None

    def _guards(
        self,
        fakes: Sequence[Tensor],
        changed: Collection[int],
        function_mode: Interceptor,
        boundary: Boundary,
        deriver: Deriver,
        conditions: Sequence[Condition],
    ) -> Guards:
        found, observer, inputs = self.recorder.found, self.job.observer, list(boundary.guards)
        for place, fake in enumerate(fakes):  # a leaf and a computed tensor can share most traces
            if not (
                place in changed or self.call.grads is not None or id(fake) in function_mode.asked_for_history
            ):
                self.guards[place] = replace(self.guards[place], is_leaf=None)
        if self.differentiated:
            inputs.append(Independent(sorted(self.differentiated), sorted(self.reaching)))
        if observer.asks_for_inference_mode:
            inputs.append(OutsideInferenceMode())
        if function_mode.asked_for_free_strides:
            inputs.append(PlainStrides())
        if self.transformed and (function_mode.asked_about_autograd or observer.asks_for_grad_mode):
            inputs.append(TrueRequiresGrad())
        for memo in memos_among((state := self.job.call.state).objects):  # it gave the trace constants
            name, held = f"the cache of {memo.function.__name__}", StateGuard(beyond(state, memo.results()))
            observer.ambient.readers[memo.function, "entry"] = name, memo.has_its_entry
            observer.ambient.readers[memo.function, "results"] = name, held.same_objects
        equalities = [fact for fact in compat.assumptions(self.recorder.mode) if isinstance(fact, sympy.Eq)]
        shapes = zip(self.names, (map(repr, guard.shape) for guard in self.guards), strict=True)
        return Guards(
            self.guards,
            self.names,
            inputs,
            deriver.sizes,
            " and ".join([all_of(equalities), *found.comparisons, *found.guards]),
            self.job.numbers,
            found.guards,
            conditions,
            AmbientGuard(observer.ambient.readers),
            {name: found.size_guards[x] for name, shape in shapes for x in shape if x in found.size_guards},
            found.has_handler,
            writes_arrays=self.job.writes_arrays or any(memory.written for memory in found.literals),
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
        numbers = {name: Number(recorder, name, value, [name]) for name, value in call.numbers().items()}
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
            stack.enter_context(as_in_eager(recorder, function_mode.numbers))
            scopes = [(call.own(scope), names) for scope, names in self.job.observer.scopes()]
            around = symbolic_conversions(recorder, scopes, function_mode.numbers, with_numbers)
            stand_ins = replace(self.job.stand_ins, read_only=() if self.job.writes_arrays else call.arrays)
            called = call_with_tensors(call, fakes, function_mode, stand_ins, numbers, around)
        for mine, eagers in zip_longest(function_mode.raised, self.eager_run.raised):
            if not mine:
                raise refusal("it catches an error that its data causes", "Catch it outside", eagers[1])
            if not eagers or mine[0] != eagers[0]:
                raise mine[2]  # the function caught it, and went another way than in eager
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
        outputs = function_mode.differentiating
        reached = None if outputs is None else leaves_under(outputs)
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
                reached = leaves_under(outputs)
                self.differentiated.update(places)
                self.reaching.update(n for n, leaf in enumerate(leaves) if id(leaf) in reached)

    def _graph(
        self,
        inputs: list[int],
        leaves: Sequence[Tensor],
        boundary: Boundary,
        called: CallResult,
        failures: Expected,
    ) -> tuple[TracedGraph, list[Condition], list[Condition]]:
        recorder, outputs, conditions = self.recorder, list(boundary.outputs), []
        kept = {place: recorder.new_number() for place in boundary.kept}
        in_state, hooked = len(self.call.state.tensors), outputs_in(called.effects.module_calls)
        sources = [GradLeaf(leaf, place, int(place >= in_state)) for place, leaf in enumerate(leaves)]
        sources += [
            GradLeaf(outputs[n], number, _NEW_LEAVES, boundary.lineage.edges.get(n), n in hooked)
            for n, number in kept.items()
        ]
        orders = list(map(order_of, outputs))
        numbers = [recorder.value(output).number for output in outputs]
        for number, (expected, line) in (*recorder.found.conditions.items(), *failures.items()):
            conditions.append(Condition(len(outputs), expected, line, of_rewrite=number == self.finite))
            outputs.append(recorder.joint_graph.values[number].fake)
            numbers.append(number)
            orders.append(None)
        forced, asserts = [value.number for value in recorder.joint_graph.drawn], dict(recorder.found.asserts)
        used = recorder.joint_graph.ancestry(numbers)
        forced += [results[0] for results in recorder.found.checking if used.isdisjoint(results)]
        traced, count = (
            TracedGraph(inputs, sources, outputs, numbers, forced, asserts, orders, kept=kept),
            len(recorder.found.conditions),
        )
        return traced, conditions[:count], conditions[count:]

    def _checked_backward(
        self,
        deriver: Deriver,
        traced: TracedGraph,
        boundary: Boundary,
        can_defer: bool,
        symbolic: bool,
    ) -> TracedGraph | None:
        """The backward of the outputs that eager has too. If eager has none, whoever asks will hear why."""

        def backward_of(places: Collection[int]) -> TracedGraph:
            cotangents = tuple(False if place in places else None for place in range(len(traced.outputs)))
            return deriver.backward(traced, traced.default_request()._replace(cotangents=cotangents))

        if not (traced.groups() and boundary.seeded):
            return None
        try:
            return backward_of(boundary.seeded)
        except Exception as error:
            if symbolic and compat.needs_fixed_sizes(error):
                raise  # the call is then traced with fixed sizes
            if can_defer:
                raise UntraceableHooks from None
            if self._eager_has_backward():
                raise
        # After `y = x.exp().add_(1)`, `y` has no gradient in `x`. Other pairs have theirs, as in eager.
        traced.ungroup()
        self.has_full_backward, seeded, boundary.seeded = False, boundary.seeded, []
        for place in seeded:
            with suppress(Exception):
                backward_of([place])
                boundary.seeded.append(place)
        return backward_of(boundary.seeded) if boundary.seeded else None

    def _eager_has_backward(self) -> bool:
        eager = self.eager_run
        outputs = [y for y in (*eager.called.outputs, *eager.copies) if y.grad_fn]
        try:
            eager.gradients(outputs, [x for x in eager.leaves if x.requires_grad], retain_graph=True)
        except RuntimeError:
            return False
        return True

    def _not_forward(self, deriver: Deriver, traced: TracedGraph, has_hooks: bool) -> str:
        """Why forward mode, which is the backward of a backward, cannot be had from this trace."""
        if untracked := self.recorder.found.untracked:
            return f"it has a custom Function or runs ops under no_grad{located(untracked[0])}"
        for op, line in self.recorder.found.own_jvps.items():
            return f"the forward mode of {op} does not follow from its backward{located(line)}"
        if has_hooks or not traced.groups():
            return "it has backward hooks" * has_hooks
        flags = tuple(y.requires_grad or None for y in traced.outputs)
        try:
            first = deriver.backward(
                traced, traced.default_request()._replace(cotangents=flags, create_graph=True)
            )
            if groups := [first.reached[group[0]].number in first.inputs for group in first.groups()]:
                deriver.backward(first, first.default_request()._replace(groups=tuple(groups)))
        except RuntimeError as error:
            if compat.lacks_derivative(error):  # as for `hardsigmoid`, which has a forward mode of its own
                return f"its backward has no derivative ({summarise(error).rstrip('.')})"
        except Refusal as refused:
            return refused.cause
        return ""
