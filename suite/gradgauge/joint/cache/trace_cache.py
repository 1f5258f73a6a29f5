"""Finding the trace that fits a call, or making one."""

import copy
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from gradgauge.base import compat
from gradgauge.base.objects.generators import same_draws
from gradgauge.base.objects.introspection import positional_names
from gradgauge.base.objects.snapshot import Snapshot, is_number, name_of
from gradgauge.base.objects.threads import not_collecting, others_run_user_code
from gradgauge.base.util.devices import is_capturing, may_be_captured
from gradgauge.errors import summarise
from gradgauge.joint.autograd.executable import LOCK, BuildCache
from gradgauge.joint.cache.backstop import Backstop, what_changed
from gradgauge.joint.cache.changing import ARGUMENTS, STATE, Changing
from gradgauge.joint.cache.fallback import Fallback
from gradgauge.joint.cache.last_call import LastCall, noted
from gradgauge.joint.cache.recompile import Shapes, Situation
from gradgauge.joint.call import CallInputs, argument_name
from gradgauge.joint.capture import attempts
from gradgauge.joint.capture.eager_run import EagerRun
from gradgauge.joint.capture.observing import Observer
from gradgauge.joint.capture.substitute import StandIns, begin_call
from gradgauge.joint.capture.tracer import TraceJob
from gradgauge.joint.capture.unread import Unread, WasRead, stands_for
from gradgauge.joint.guards import OtherBranch
from gradgauge.joint.guards.state import StateGuard
from gradgauge.joint.guards.tensors import TensorGuard
from gradgauge.joint.ir.lines import Refusal, as_refusal, first_line, refusal
from gradgauge.joint.record.interception import UsesGrads
from gradgauge.joint.trace import BoundTrace, Trace

_KEPT_STATES = 16
_KEPT_TRACES = 64
_KEPT_PLANS = 4096
_REFUSED_LOOKS = 2
_FORWARD_MODE = 2


def modes() -> tuple[Any, ...]:
    """The global switches that change what a function computes."""
    autocast = compat.autocast_active() and tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")
    )
    return (
        torch.is_grad_enabled(),
        _FORWARD_MODE + compat.forward_mode_depth()
        if compat.in_forward_mode()
        else compat.transforms_active(),
        autocast,
        torch.get_default_dtype(),
        compat.function_modes() and torch.get_default_device().type != "cpu" and torch.get_default_device(),
        torch.are_deterministic_algorithms_enabled(),
    )


def _looks(tensors: Sequence[Tensor], transformed: bool) -> tuple[Any, ...]:
    """All that decides a tensor's `TensorGuard` and whether it is dense, and cheaper to take."""
    try:
        if transformed:
            return tuple(map(TensorGuard.of, tensors))
        return tuple(
            [
                (
                    x.shape,
                    x.stride(),
                    x.dtype,
                    x.device,
                    x.requires_grad,
                    x.is_leaf,
                    x.is_conj(),
                    x.is_neg(),
                    type(x),
                )
                for x in tensors
            ]
        )
    except RuntimeError:  # no strides; `_refuse_exotic` says which
        return (object(),)


@dataclass
class Family:
    """The traces for one Python state, by arguments and modes, and the plans made from them.

    `refused` has the calls that could not be traced, by the same key and then by their tensors' looks.
    """

    traces: dict[tuple[Any, ...], list[Trace]] = field(default_factory=dict)
    plans: dict[tuple[Any, ...], dict[tuple[Any, ...], list[BoundTrace]]] = field(default_factory=dict)
    refused: dict[tuple[Any, ...], dict[tuple[Any, ...], Refusal]] = field(default_factory=dict)

    def refusal_of(self, key: tuple[Any, ...], looks: tuple[Any, ...]) -> Refusal | None:
        """What failed for one size may hold for that size alone, but hardly what failed for several."""
        found = self.refused.get(key, {})
        return found.get(looks) or (next(iter(found.values())) if len(found) >= _REFUSED_LOOKS else None)

    def add(self, key: tuple[Any, ...], trace: Trace) -> None:
        self.traces[key] = [trace, *self.traces.pop(key, ())][:_KEPT_TRACES]
        if len(self.traces) > _KEPT_TRACES:
            del self.traces[next(iter(self.traces))]
        self._forget_plans()

    def drop(self, is_unwanted: Callable[[Trace], bool]) -> None:
        self.traces = {key: [x for x in some if not is_unwanted(x)] for key, some in self.traces.items()}
        self._forget_plans()

    def _forget_plans(self) -> None:
        for plans in self.plans.values():
            plans.clear()


@dataclass(frozen=True)
class _State:
    snapshot: Snapshot
    guard: StateGuard
    family: Family
    plans: dict[tuple[Any, ...], list[BoundTrace]]


class _LookAgain(BaseException):
    """Tracing has changed what is guarded, so the call must be walked anew."""


class _Lazy(Refusal):
    pass


class _RaisedOnCopies(Exception):
    """The real call will tell whether its cause is the function's own error."""


@dataclass(frozen=True)
class Options:
    """As for `compile`."""

    dynamic: bool | None = None
    fullgraph: bool = False
    assume_constant: tuple[str, ...] = ()
    rewrite: bool = True


class TraceCache:
    """`argument_slots` has every set of changing arguments that a key uses."""

    def __init__(self, fn: Callable[..., Any], build_cache: BuildCache, options: Options) -> None:
        compat.require("compile", *compat.features_of_engine(build_cache.engine.name))
        self.fn = fn
        self.build_cache = build_cache
        self.options = options
        self.uses_grads = False
        self.families: dict[tuple[Any, ...], Family] = {}
        self.argument_slots: dict[frozenset[str], None] = {}
        self.last_call: LastCall = "no call has been made yet"
        self.shapes = Shapes()
        self._state: _State | None = None
        self._last: Situation | None = None
        self._changing = Changing(options.assume_constant)
        self._observer = Observer(options.assume_constant, self._changing.allowed)
        self._backstop = Backstop()
        self._fallback = Fallback(fn, build_cache.stats)
        self._turn: AbstractContextManager[object] | None = None
        self._data_has_varied = False

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._fallback.calls += 1
        why, remember = self._fallback.of_all_calls, None
        try:
            if why is None and self._turn is None:
                return self._run(args, kwargs, has_turn=False)
            if why is None and self._turn:
                with self._turn:
                    return self._run(args, kwargs, has_turn=True)
        except _Lazy as lazy:
            if isinstance(self.fn, nn.modules.lazy.LazyModuleMixin) and self.fn.has_uninitialized_params():
                compat.initialise_lazy_module(self.fn, args, kwargs)
                return self(args, kwargs)
            why = refusal(str(lazy), "Call the module first")
        except _RaisedOnCopies as raised:
            if self.options.fullgraph:
                raise raised.args[0].__cause__ from None
            why, remember = raised.args
        except Refusal as error:
            if self.options.fullgraph:
                raise
            why = _bare(error)
        if self.options.fullgraph:
            raise _bare(why)
        assert why is not None
        result = self.fn(*args, **kwargs)
        self.last_call = f"the last call ran in eager, because {why.cause}"
        if remember:
            remember(why)
        self._fallback.note_eager_run(why)
        return result

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], has_turn: bool) -> Any:
        if context := compat.needing_eager():
            cause = f"it is called under {context}, which a graph would bypass"
            raise refusal(cause, "Enter that inside the function", first_line(self.fn))
        state, call, key = self.look(args, kwargs)
        exact = (key, _looks(call.arguments.tensors, key[0][1]))
        plans, branch, stale, backstop = state.plans.get(exact), None, "", self._backstop
        traces = self.build_cache.stats.traces
        if plans is None:
            if len(state.plans) >= _KEPT_PLANS:
                state.plans.clear()
            plans = state.plans[exact] = list(self._fitting(state.family, key, call))
        backstop.countdown -= 1
        if backstop.countdown <= 0:
            with LOCK:
                backstop.begin_round(
                    x for family in self.families.values() for some in family.traces.values() for x in some
                )
        if self._turn and not has_turn:
            return self(args, kwargs)
        for plan in plans:
            guards = plan.trace.guards
            if name := guards.stale():
                stale = f"{name} changed"
            elif guards.conditions and guards.is_rewritten and may_be_captured():
                stale = "a CUDA graph could not check a rewritten derivative"
            elif plan.holds == guards.shapes.holds or plan.trace.plan(call.tensors, self.guards(call)):
                if backstop.waiting and (difference := self._difference(call, plan)):
                    call, plan = self._after_difference(args, kwargs, plan.trace, difference)
                    return self._complete((args, kwargs), call, plan)
                try:
                    result = self._attempt((args, kwargs), call, plan)
                except OtherBranch as other:
                    branch = branch or other
                    continue
                if plan is not plans[0]:
                    state.plans[exact] = [plan, *(other for other in plans if other is not plan)]
                return result
        if why := state.family.refusal_of(*exact) or self._fallback.of_new_calls:
            raise _bare(why)
        if is_capturing():
            raise refusal("a CUDA graph is captured before its trace", "Warm up on a side stream first")
        self._data_has_varied |= branch is not None
        begin_call()
        with LOCK:
            is_news = traces != self.build_cache.stats.traces  # another thread may have traced this call
            found = None if is_news else self._new_plan_or_refusal(args, kwargs, str(branch or stale))
        if found is None or (self._turn and not has_turn and others_run_user_code()):
            return self(args, kwargs)
        return self._complete((args, kwargs), *found)

    def _new_plan_or_refusal(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str
    ) -> tuple[CallInputs, BoundTrace]:
        def remember(why: Refusal) -> None:
            if why.recurs:
                family.refused.setdefault(key, {})[looks] = _bare(why)
            self._fallback.note_refusal(_bare(why))

        try:
            return self.new_plan(args, kwargs, reason)
        except Exception as error:
            state, call, key = self.look(args, kwargs)  # tracing may have changed what is guarded
            family, looks = state.family, _looks(call.arguments.tensors, key[0][1])
            if isinstance(error, Refusal):
                remember(error)
                raise
            cause = f"it raises on copies of its tensors ({summarise(error).rstrip('.')})"
            why = refusal(cause, "Compute what it differentiates inside the function", as_refusal(error).line)
            why.__cause__ = error
            raise _RaisedOnCopies(why, remember) from None

    def _attempt(self, arguments: Any, call: CallInputs, plan: BoundTrace) -> Any:
        this_call = noted(self.last_call, arguments, call, plan)
        result = plan.trace.run(call, plan, self._fallback.give_up)
        self.last_call = this_call
        return result

    def _complete(self, arguments: Any, call: CallInputs, plan: BoundTrace) -> Any:
        """With a trace of this very call."""
        try:
            return self._attempt(arguments, call, plan)
        except OtherBranch as other:
            cause = "a branch on the data is so close that rounding decides it"
            if other.__cause__:
                cause = f"its graph raises {summarise(other.__cause__).rstrip('.')}"
            raise refusal(cause, "Use torch.where in place of the branch", other.line) from other

    def _difference(self, call: CallInputs, plan: BoundTrace) -> str | None:
        trace = plan.trace
        if trace not in self._backstop.waiting or is_capturing():
            return None
        if trace.check is None or not trace.applies(call, plan):
            return None
        self._backstop.waiting.discard(trace)
        self.build_cache.stats.verified += 1
        begin_call()
        # Its short-lived objects would set off a full collection.
        with LOCK, attempts.as_traced(), not_collecting():
            return trace.check.difference(call, self.guards(call), plan)

    def _after_difference(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], stale: Trace, difference: str
    ) -> tuple[CallInputs, BoundTrace]:
        self.families.clear()
        self._state, is_hopeless, found = None, self._backstop.found_difference(), None
        with suppress(Exception):
            found = self.new_plan(args, kwargs, f"the backstop found that {difference}")
        changed = what_changed(stale, found[1].trace) if found else "it cannot be traced again"
        outcome = "runs in eager from now on" if is_hopeless or found is None else "was traced again"
        warnings.warn(
            f"gradgauge's graph no longer agrees with the Python code: {difference}. State that has no guard "
            f"has changed, and {changed}. Recent calls may have used the old state. The function {outcome}. "
            "Pass that state as an argument.",
            RuntimeWarning,
            stacklevel=5,
        )
        if is_hopeless or found is None:
            why = refusal("state that has no guard keeps changing", "Pass that state as an argument")
            self._fallback.give_up(_bare(why))
            raise why
        return found

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        state, call, key = self.look(args, kwargs)
        plans = [x for x in self._fitting(state.family, key, call) if not x.trace.guards.stale()]
        if (plan := next((x for x in plans if x.trace.applies(call, x)), None)) is None:
            call, plan = self.new_plan(args, kwargs)
            values, sizes = plan.trace.inputs(call.detached(), plan, plan.sizes)
            function = plan.trace.graph
            values += function.constants_at(sizes)
            with same_draws(values), torch.no_grad():
                function.executable([values[place] for place in function.feed], sizes)
        self.last_call = noted(self.last_call, (args, kwargs), call, plan)

    def look(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_State, CallInputs, tuple[Any, ...]]:
        """The function's state, all that the call can read, and the key of its traces."""
        state = self._state
        if state is None or not (state.guard.same_objects() and state.guard.same_tensors()):
            with LOCK:  # what a trace on another thread has put in is gone by then
                is_same = state is not None and state.guard.same_objects()
                state = self._state = self._settled(
                    state.snapshot if state and is_same else self._snapshot_state()
                )
        arguments = Snapshot((args, kwargs), state.snapshot, False, self._changing.names[ARGUMENTS])
        tensors, grads = state.snapshot.tensors + arguments.tensors, None
        if self.uses_grads:
            grads = [tensor.grad if tensor.is_leaf else None for tensor in tensors]
            arguments.add(grads, "grads")
            tensors = state.snapshot.tensors + arguments.tensors
        return state, CallInputs(state.snapshot, arguments, tensors, grads), (modes(), (*arguments.tokens,))

    def _snapshot_state(self, explain: bool = False) -> Snapshot:
        found = Snapshot(self.fn, explain=explain, changing=self._changing.names[STATE])
        found.add(compat.global_module_hooks(), "the hooks on all modules")
        self._observer.extend(found)
        return found

    def _settled(self, found: Snapshot) -> _State:
        _refuse_exotic(found.tensors, lambda: list(map(name_of, found.paths)))
        tokens = tuple(found.tokens)
        family = self.families[tokens] = self.families.pop(tokens, Family())
        if len(self.families) > _KEPT_STATES:
            del self.families[next(iter(self.families))]
        if len(family.plans) >= _KEPT_PLANS:
            family.plans.clear()
        plans = family.plans.setdefault(_looks(found.tensors, modes()[1]), {})
        return _State(found, StateGuard(found), family, plans)

    def guards(self, call: CallInputs) -> list[TensorGuard]:
        _refuse_exotic(call.tensors, lambda: call.names(positional_names(self.fn)))
        return list(map(TensorGuard.of, call.tensors))

    def _fitting(self, family: Family, key: tuple[Any, ...], call: CallInputs) -> Iterator[BoundTrace]:
        guards = self.guards(call)
        return filter(None, (trace.plan(call.tensors, guards) for trace in family.traces.get(key, ())))

    def new_plan(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str = ""
    ) -> tuple[CallInputs, BoundTrace]:
        with LOCK:
            while True:
                state, call, key = self.look(args, kwargs)
                guards, names = self.guards(call), call.names(positional_names(self.fn))
                situation = self._situation(call, key[0], dict(zip(names, guards, strict=True)))
                if self._last:
                    reason = reason or situation.since(self._last)
                try:
                    for side, changed in enumerate(situation.changed_since(self._last) if self._last else ()):
                        if self._changing.add(side, changed):
                            raise _LookAgain
                    trace = self._trace(call, guards, names)
                except UsesGrads:
                    self.uses_grads = True
                except _LookAgain:
                    self._state = None
                except Refusal:
                    self._last = situation  # so that a counter in the state does not make each call a new one
                    raise
                else:
                    break
            self._last = situation
            situation.fixed_at.update(trace.guards.fixed_at)
            self._count(reason)
            # A graph reads what it changes, and writes it back later. No other call may come between.
            if self._turn is None and (trace.writes or trace.stored):
                self._turn = threading.RLock()
            self.argument_slots[self._changing.names[ARGUMENTS]] = None
            state.family.add(key, trace)
            plan = trace.plan(call.tensors, guards)
            assert plan is not None
            return call, plan

    def _trace(self, call: CallInputs, guards: list[TensorGuard], names: list[str]) -> Trace:
        stand_ins, parameters = StandIns(self._changing.allowed), positional_names(self.fn)
        numbers = {
            f"n{n}": slot.name if n < len(call.state.slots) else argument_name(slot.name, parameters)
            for n, slot in enumerate(call.slots)
            if is_number(slot.value)
        }
        free, integers = self._free(call, names), self._data_has_varied or None
        review = partial(self._review, call)
        job = TraceJob(
            call,
            guards,
            names,
            numbers,
            free,
            integers,
            stand_ins,
            self._observer,
            review,
            self.options.rewrite and not may_be_captured(),
        )
        try:
            return attempts.trace(job, self.build_cache)
        except WasRead:
            self._let_read(call, list(map(stands_for, stand_ins.reads)))
        except Exception as error:
            # Code written in C rejects a stand-in without asking anything of it.
            if unseen := self._changing.stood_in_for(call, Unread.__name__ in f"{error} {error.__cause__}"):
                self._let_read(call, unseen)
            raise

    def _let_read(self, call: CallInputs, things: list[Any]) -> NoReturn:
        self._changing.was_read(call, things, positional_names(self.fn))
        raise _LookAgain

    def _review(self, call: CallInputs, eager_run: EagerRun) -> None:
        counts = self._changing.add(STATE, eager_run.called.moved)
        if self._observer.learn(call.state, call.arguments) or counts:
            raise _LookAgain
        # No stand-in notices `type`, `id` or `is`.
        known = {*call.state.places, *call.arguments.places}
        unseen = self._changing.stood_in_for(call, unguarded=False)
        if exposed := [x for x in unseen if id(x) in known or self._observer.asks_for_identity()]:
            self._let_read(call, exposed)

    def _free(self, call: CallInputs, names: Sequence[str]) -> set[tuple[int, int]] | None:
        if self.options.dynamic is False or not self.build_cache.engine.symbolic or modes()[1]:
            return None
        return self.shapes.free(call, names, every=bool(self.options.dynamic))

    def _situation(
        self, call: CallInputs, mode: tuple[Any, ...], guards: dict[str, TensorGuard]
    ) -> Situation:
        state = self._snapshot_state(explain=True)
        arguments = Snapshot(call.arguments.root[0], state, True, self._changing.names[ARGUMENTS])
        return Situation.of(state, arguments, positional_names(self.fn), mode, guards)

    def _count(self, reason: str) -> None:
        stats = self.build_cache.stats
        stats.traces += 1
        stats.last_retrace = reason or stats.last_retrace
        self._fallback.note_trace(stats.last_retrace or "")
        if self._fallback.of_new_calls:  # finding that one with conditions does not fit takes a whole run
            for family in self.families.values():
                family.drop(lambda trace: bool(trace.guards.branches))


def _bare(why: Any) -> Refusal:
    """Without the traceback, which would keep a call's tensors alive."""
    return copy.copy(why)


def _refuse_exotic(tensors: Sequence[Tensor], names: Callable[[], Sequence[str]]) -> None:
    for place, tensor in enumerate(tensors):
        if type(tensor) not in (Tensor, nn.Parameter):
            if nn.parameter.is_lazy(tensor):
                raise _Lazy(f"{names()[place]} belongs to a lazy module that has not been called yet")
            raise refusal(
                f"{names()[place]} is a {type(tensor).__name__}", "Use plain tensors and parameters"
            )
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise refusal(f"{names()[place]} is sparse, nested or quantised", "Use dense tensors")
