"""Finding the trace that fits a call, or making one."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge import compat
from gradgauge.errors import UsageError
from gradgauge.joint.autograd.executable import LOCK, BuildCache
from gradgauge.joint.frontend import tracer
from gradgauge.joint.frontend.substitute import CallInputs
from gradgauge.joint.frontend.trace import BoundTrace, GuardedTrace, OtherBranch, TensorGuard
from gradgauge.joint.guards.recompile import Change, Shapes, Situation
from gradgauge.joint.guards.state_guard import StateGuard
from gradgauge.joint.guards.used_names import UsedNames
from gradgauge.joint.ir.agreement import same_draws
from gradgauge.joint.ir.lines import refusal
from gradgauge.joint.record.interception import UsesGrads
from gradgauge.objects.introspection import positional_names
from gradgauge.objects.snapshot import Snapshot, name_of

_KEPT_STATES = 16
_KEPT_TRACES = 64
_KEPT_PLANS = 4096
_RETRACES_BEFORE_WARNING = 12


def modes() -> tuple[Any, ...]:
    """The global switches that change what a function computes."""
    autocast = compat.autocast_active() and tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")
    )
    return (
        torch.is_grad_enabled(),
        compat.transforms_active(),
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
    """The traces for one Python state, by arguments and modes, and the plans made from them."""

    traces: dict[tuple[Any, ...], list[GuardedTrace]] = field(default_factory=dict)
    plans: dict[tuple[Any, ...], dict[tuple[Any, ...], list[BoundTrace]]] = field(default_factory=dict)

    def add(self, key: tuple[Any, ...], trace: GuardedTrace) -> None:
        self.traces[key] = [trace, *self.traces.pop(key, ())][:_KEPT_TRACES]
        if len(self.traces) > _KEPT_TRACES:
            del self.traces[next(iter(self.traces))]
        for plans in self.plans.values():
            plans.clear()


@dataclass(frozen=True)
class _State:
    snapshot: Snapshot
    guard: StateGuard
    family: Family
    plans: dict[tuple[Any, ...], list[BoundTrace]]


class TraceCache:
    """`dynamic` is as for `compile`."""

    def __init__(self, fn: Callable[..., Any], build_cache: BuildCache, dynamic: bool | None) -> None:
        self.fn = fn
        self.build_cache = build_cache
        self.dynamic = dynamic
        self.uses_grads = False
        self.families: dict[tuple[Any, ...], Family] = {}
        self._state: _State | None = None
        self._shapes = Shapes()
        self._last: Situation | None = None
        self._unread: frozenset[str] = frozenset()
        self._may_unguard = True

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if compat.in_forward_mode():
            raise UsageError("A compiled function has no forward-mode derivative. Compile around the jvp.")
        state, call, key = self.look(args, kwargs)
        exact = (key, _looks(call.arguments.tensors, key[0][1]))
        plans, branch = state.plans.get(exact), None
        if plans is None:
            if len(state.plans) >= _KEPT_PLANS:
                state.plans.clear()
            plans = state.plans[exact] = list(self._fitting(state.family, key, call))
        for plan in plans:
            if plan.holds == plan.trace.shape_guard.holds or plan.trace.plan(call.tensors, self.guards(call)):
                try:
                    result = plan.trace.run(call, plan)
                except OtherBranch as other:
                    branch = other
                    continue
                if plan is not plans[0]:
                    state.plans[exact] = [plan, *(other for other in plans if other is not plan)]
                return result
        call, plan = self.new_plan(args, kwargs, f"the data took another way{branch}" if branch else None)
        try:
            return plan.trace.run(call, plan)
        except OtherBranch as other:
            if other.__cause__:
                raise other.__cause__ from None
            cause = "a branch on the data is so close that rounding decides it"
            raise refusal(cause, "Use torch.where in place of the branch", other.line) from other

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        state, call, key = self.look(args, kwargs)
        if next(self._fitting(state.family, key, call), None) is None:
            call, plan = self.new_plan(args, kwargs)
            values, sizes = plan.trace.inputs([tensor.detach() for tensor in call.tensors], plan)
            function = plan.trace.function
            with same_draws(values), torch.no_grad():
                function.executable([[*values, *function.constants][place] for place in function.feed], sizes)

    def look(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_State, CallInputs, tuple[Any, ...]]:
        """The function's state, all that the call can read, and the key of its traces."""
        state = self._state
        if state is None or not state.guard.same_objects():
            state = self._state = self._settled(self._snapshot_state(self._unread))
        elif not state.guard.same_tensors():
            state = self._state = self._settled(state.snapshot)
        arguments = Snapshot((args, kwargs), state.snapshot)
        tensors, grads = state.snapshot.tensors + arguments.tensors, None
        if self.uses_grads:
            grads = [tensor.grad if tensor.is_leaf else None for tensor in tensors]
            arguments.add(grads, "grads")
            tensors = state.snapshot.tensors + arguments.tensors
        return (
            state,
            CallInputs(state.snapshot, arguments, tensors, grads),
            (modes(), tuple(arguments.tokens)),
        )

    def _snapshot_state(self, unread: frozenset[str], explain: bool = False) -> Snapshot:
        found = Snapshot(self.fn, explain=explain, unread=unread)
        found.add(compat.global_module_hooks(), "the hooks on all modules")
        return found

    def _settled(self, found: Snapshot) -> _State:
        _refuse_exotic(found.tensors, list(map(name_of, found.paths)))
        tokens = tuple(found.tokens)
        family = self.families[tokens] = self.families.pop(tokens, Family())
        if len(self.families) > _KEPT_STATES:
            del self.families[next(iter(self.families))]
        if len(family.plans) >= _KEPT_PLANS:
            family.plans.clear()
        plans = family.plans.setdefault(_looks(found.tensors, compat.transforms_active()), {})
        return _State(found, StateGuard(found), family, plans)

    def guards(self, call: CallInputs) -> list[TensorGuard]:
        if any(
            type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided or x.is_nested
            for x in call.tensors
        ):
            _refuse_exotic(call.tensors, call.names(positional_names(self.fn)))
        return list(map(TensorGuard.of, call.tensors))

    def _fitting(self, family: Family, key: tuple[Any, ...], call: CallInputs) -> Iterator[BoundTrace]:
        guards = self.guards(call)
        return filter(None, (trace.plan(call.tensors, guards) for trace in family.traces.get(key, ())))

    def new_plan(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str | None = None
    ) -> tuple[CallInputs, BoundTrace]:
        with LOCK:
            state, call, key = self.look(args, kwargs)
            guards, names = self.guards(call), call.names(positional_names(self.fn))
            situation = self._situation(call, key[0], dict(zip(names, guards, strict=True)))
            change = situation.since(self._last) if self._last else Change("")
            mentions = UsedNames()
            try:
                with mentions.listening() if change.keys or self._unread else nullcontext():
                    trace = tracer.trace(call, guards, names, self._free(call, names), self.build_cache)
            except UsesGrads:
                self.uses_grads = True
                return self.new_plan(args, kwargs, reason)
            stores = any(place < len(call.state.holders) for place, _ in trace.effects.stores)
            if self._unread and (stores or any(name in mentions for name in self._unread)):
                self._may_unguard = False
                self._unguard(frozenset())
                return self.new_plan(args, kwargs, reason)
            self._last = situation
            self._count(reason or change.sentence)
            state.family.add(key, trace)
            unread = self._unread | {
                name for name in change.keys if type(name) is str and name not in mentions
            }
            helps = unread != self._unread and self._snapshot_state(unread).tokens != state.snapshot.tokens
            if helps and self._may_unguard and not stores:
                self._unguard(unread)
            plan = trace.plan(call.tensors, guards)
            assert plan is not None
            return call, plan

    def _unguard(self, names: frozenset[str]) -> None:
        """Stop watching attributes and globals that change and are never read, such as a log."""
        self._unread, self._state, self._last = names, None, None
        self.families.clear()

    def _free(self, call: CallInputs, names: Sequence[str]) -> set[tuple[int, int]] | None:
        if self.dynamic is False or not self.build_cache.engine.symbolic or compat.transforms_active():
            return None
        return self._shapes.free(call, names, every=bool(self.dynamic))

    def _situation(
        self, call: CallInputs, mode: tuple[Any, ...], guards: dict[str, TensorGuard]
    ) -> Situation:
        state = self._snapshot_state(self._unread, explain=True)
        arguments = Snapshot(call.arguments.root[0], state, explain=True)
        return Situation.of(state, arguments, positional_names(self.fn), mode, guards)

    def _count(self, reason: str) -> None:
        stats = self.build_cache.stats
        stats.traces += 1
        stats.last_retrace = reason or stats.last_retrace
        if stats.traces == _RETRACES_BEFORE_WARNING:
            warnings.warn(
                f"gradgauge has traced this {stats.traces} times, last because {stats.last_retrace}. "
                "Keep a number that changes in a tensor, and pass the function only what it reads.",
                RuntimeWarning,
                stacklevel=5,
            )


def _refuse_exotic(tensors: Sequence[Tensor], names: Sequence[str]) -> None:
    for name, tensor in zip(names, tensors, strict=True):
        if nn.parameter.is_lazy(tensor):
            raise refusal(f"{name} belongs to a lazy module", "Call the module once before compiling it")
        if type(tensor) not in (Tensor, nn.Parameter):
            raise refusal(f"{name} is a {type(tensor).__name__}", "Use plain tensors and parameters")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise refusal(f"{name} is sparse, nested or quantised", "Use dense tensors")
