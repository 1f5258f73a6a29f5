"""Call the user's function on fake tensors or copies, then restore its Python state."""

import builtins
import logging
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects import holders, snapshot, threads
from gradgauge.base.objects.snapshot import Slot, Snapshot, is_number
from gradgauge.base.objects.swapping import differ, put, showing, with_stand_ins
from gradgauge.base.objects.twins import Twins
from gradgauge.joint.capture.aliasing import Lineage
from gradgauge.joint.capture.output_spec import Contents, Entries, Template, TemplateBuilder
from gradgauge.joint.capture.unread import Unread, WasRead, stands_for
from gradgauge.joint.ir.lines import naming
from gradgauge.joint.record.interception import GradTracker
from gradgauge.joint.record.substitutes import patched

_thread = threading.local()


def is_substituting() -> bool:
    """Whether this thread is inside a function that is being traced or checked."""
    return getattr(_thread, "substituting", False)


@contextmanager
def substituting() -> Iterator[None]:
    before, _thread.substituting = is_substituting(), True
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        _thread.substituting = before


def begin_call() -> None:
    """One call may run the function many times. Only its first run prints and logs."""
    _thread.has_run = False


@contextmanager
def _quiet_if_repeated() -> Iterator[None]:
    is_repeated, _thread.has_run = getattr(_thread, "has_run", False), True
    outlets = {(builtins, "print"): _nothing, (logging.Logger, "handle"): _nothing}
    with threads.on_this_thread(outlets if is_repeated else {}):
        yield


def _nothing(*_: Any, **__: Any) -> None:
    pass


@dataclass(frozen=True)
class PythonState:
    """The places of a function's state, without the arguments of the call that found them."""

    places: Sequence[Any]
    attributes: Sequence[threads.PerThread]

    @contextmanager
    def showing(self, contents: Sequence[holders.Items]) -> Iterator[None]:
        with threads.installed(self.attributes), showing(self.places, contents):
            yield


@dataclass(slots=True)
class CallInputs:
    """Everything that one call can read. `grads` holds the `.grad` of the first tensors, if they matter."""

    state: Snapshot
    arguments: Snapshot
    tensors: list[Tensor]
    grads: list[Tensor | None] | None
    twins: Twins | None = None

    @property
    def holders(self) -> list[Any]:
        return self.state.holders + self.arguments.holders

    @property
    def holder_paths(self) -> list[snapshot.Path]:
        return self.state.holder_paths + self.arguments.holder_paths

    @property
    def slots(self) -> list[Slot]:
        return self.state.slots + self.arguments.slots

    def unshared(self) -> "CallInputs":
        """The call on which stand-ins can be put without another thread meeting them."""
        if not threads.others_run_user_code():
            return self
        twins = Twins(self.state, self.arguments)
        state, arguments = twins.snapshot(self.state), twins.snapshot(self.arguments)
        return CallInputs(state, arguments, self.tensors, twins.of(self.grads), twins)

    def own(self, place: Any) -> Any:
        """A module's globals or a tensor's attributes, as the function sees them in this call."""
        return self.twins.known(place) if self.twins else place

    def python_state(self) -> "PythonState":
        return PythonState(self.state.holders, self.twins.attributes if self.twins else ())

    def detached(self) -> "CallInputs":
        return CallInputs(self.state, self.arguments, [tensor.detach() for tensor in self.tensors], None)

    def numbers(self) -> dict[str, Any]:
        """The changing numbers, by the names that a trace's source has for them."""
        return {f"n{n}": slot.value for n, slot in enumerate(self.slots) if is_number(slot.value)}

    def names(self, parameters: Sequence[str] = ()) -> list[str]:
        """Each tensor's name. `parameters` names the positional arguments."""
        names = list(map(snapshot.name_of, self.state.paths))
        for path in self.arguments.paths:
            names.append(argument_name(snapshot.name_of(path), parameters, names))
        return names


def argument_name(name: str, parameters: Sequence[str], tensors: Sequence[str] = ()) -> str:
    """For what a snapshot of the arguments calls `name`."""
    kind, first, *rest = f"{name}.".split(".")
    if kind == "grads":
        return f"{tensors[int(first)]}.grad" if first and int(first) < len(tensors) else "a .grad"
    if kind == "0" and first:
        first = parameters[int(first)] if int(first) < len(parameters) else f"args.{first}"
    return ".".join([first, *rest]).rstrip(".") or "the arguments"


@dataclass(frozen=True)
class CallEffects:
    """What a call returns, and what it does in Python.

    Attributes:
        stores: The new contents of each holder that it changes.
        calls: Further effects, each a template for a function and its arguments.
        hooks: Each a template for a tensor and its hook, or None for `retain_grad`.
        module_calls: For modules with backward hooks, a template for the module, its inputs and its outputs.
    """

    result: Template
    stores: tuple[tuple[int, Entries], ...]
    calls: tuple[Template, ...] = ()
    hooks: tuple[Template, ...] = ()
    module_calls: tuple[Template, ...] = ()


@dataclass(frozen=True)
class CallResult:
    """What came of one run of the Python function.

    Attributes:
        left: What the state's holders held when the function returned.
        unchanged: Holders that are among the stores only so that two runs list the same ones.
        moved: The names of the state's numbers that the call changed, and of the lists that it extended.
        blind_writes: What was written to stand-ins. A backward may add to it.
    """

    effects: CallEffects
    outputs: list[Tensor]
    left: list[holders.Items]
    unchanged: Collection[int]
    moved: set[str]
    blind_writes: Sequence[Any]


@dataclass
class StandIns:
    """What the function gets in place of the objects that have no guard.

    Attributes:
        allowed: Unguarded objects that it may read, by id.
        reads: The stand-ins that it has read.
    """

    allowed: Collection[int] = ()
    reads: list[Unread] = field(default_factory=list)


def call_with_tensors(
    call: CallInputs,
    tensors: Sequence[Tensor],
    function_mode: GradTracker,
    stand_ins: StandIns,
    numbers: Mapping[str, Any],
    around: AbstractContextManager[object] = nullcontext(),  # noqa: B008
) -> CallResult:
    """`numbers` stand in for the changing ones. `around` is entered for the function's call alone."""
    with threads.installed(call.python_state().attributes), naming(call.state.submodules()):
        return _call_with_tensors(call, tensors, function_mode, stand_ins, numbers, around)


def _call_with_tensors(
    call: CallInputs,
    tensors: Sequence[Tensor],
    function_mode: GradTracker,
    stand_ins: StandIns,
    numbers: Mapping[str, Any],
    around: AbstractContextManager[object],
) -> CallResult:
    writes: list[tuple[Any, ...]] = []
    by_id: dict[int, Any] = {id(real): tensor for real, tensor in zip(call.tensors, tensors, strict=True)}
    for thing, _ in (*call.state.unguarded, *call.arguments.unguarded):
        if id(thing) not in stand_ins.allowed:
            by_id[id(thing)] = Unread(thing, stand_ins.reads, writes)
    places = call.holders
    shown = with_stand_ins(places, by_id)
    known = {
        id(by_id.get(id(thing), thing)): (side, place)
        for side, found in enumerate((call.state, call.arguments))
        for place, thing in enumerate(found.objects)
    }
    index, with_numbers = {id(holder): n for n, holder in enumerate(places if call.slots else ())}, set()
    for number, slot in enumerate(call.slots):
        place = index[id(slot.holder)]
        if is_number(slot.value):
            with_numbers.add(place)
            stand_in = numbers[f"n{number}"]
        else:
            stand_in = Unread(slot.value, stand_ins.reads, writes)
            known[id(stand_in)] = (2, number)
        shown[place] = put(shown[place], slot, stand_in)
    arrays = [*call.state.arrays, *call.arguments.arrays]
    with showing(places, shown), _restored(arrays) as contents:
        attributes = _lend_attributes([call.own(vars(x)) for x in call.tensors], tensors)
        for tensor, grad in zip(tensors, call.grads or (), strict=False):
            if grad is not None:
                tensor.grad = grad
        ((args, kwargs),) = call.arguments.root
        histories = [tensor.grad_fn for tensor in tensors]
        require_alike = call.twins.require_shared_state_alike if call.twins else _nothing
        require_alike()
        with substituting(), patched(function_mode.hooks), _quiet_if_repeated(), around, function_mode:
            result = call.state.root[0](*args, **kwargs)
        require_alike()
        if stand_ins.reads:  # the function caught the exception
            raise WasRead
        if call.grads is not None:
            call.grads[:] = [tensor.grad if tensor.is_leaf else None for tensor in tensors[: len(call.grads)]]
        originals = call.twins.originals if call.twins else {}
        owners = (holder.owner for holder in places if isinstance(holder, holders.Fields))
        cells = {id(owner): originals.get(id(owner), owner) for owner in owners}
        builder = TemplateBuilder(known, getattr(function_mode, "numbers", {}), cells)
        template = builder.template_of(result)
        now = list(map(holders.items, places))
        changed = {n for n, held in enumerate(now) if (held or shown[n]) and differ(held, shown[n])}
        calls = [(getattr(type(stands_for(target)), name), target, *args) for target, name, args in writes]
        calls += [
            (np.copyto, x, Contents(x.copy()))
            for x, old in zip(arrays, contents, strict=True)
            if x.tobytes() != old.tobytes()
        ]
        stores = tuple((n, builder.entries(places[n])) for n in sorted(changed | with_numbers))
        is_plain = all(len(compat.layers(tensor)) == 1 for tensor in call.tensors)  # outside `torch.func`
        if function_mode.hooks.traced and is_plain:
            written = [x for x, node in zip(tensors, histories, strict=True) if x.grad_fn is not node]
            shown_too = [*written, *(tensor for tensor, _ in function_mode.hooks.tensor_hooks())]
            lineage = Lineage.of([*builder.outputs, *shown_too], function_mode.hooks.edges())
            function_mode.hooks.move_off([*builder.outputs, *written], any(lineage.ancestors.values()))
        effects = CallEffects(
            template,
            stores,
            tuple(builder.call_of(*parts) for parts in (*calls, *attributes())),
            tuple(map(builder.template_of, function_mode.hooks.tensor_hooks())),
            tuple(
                builder.template_of((x.module, x.inputs, x.outputs)) for x in function_mode.hooks.module_calls
            ),
        )
        left = now[: len(call.state.holders)]
        moved = _moved(call.state, changed, shown, left)
        return CallResult(effects, builder.outputs, left, with_numbers - changed, moved, writes)


def _moved(
    state: Snapshot, changed: set[int], before: Sequence[holders.Items], after: Sequence[holders.Items]
) -> set[str]:
    found = set()
    for place in (n for n in changed if n < len(state.holders)):
        holder, path, old, new = state.holders[place], state.holder_paths[place], before[place], after[place]
        if isinstance(holder, list | deque) and len(new) > len(old):
            found.add(snapshot.name_of(path))
        for (key, was), (same_key, now) in zip(old, new, strict=False):
            if is_number(was) and is_number(now) and key is same_key and was != now:
                found.add(snapshot.name_of((path, key)))
    return found


@contextmanager
def _restored(arrays: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
    contents = [array.copy() for array in arrays]
    try:
        yield contents
    finally:
        for array, old in zip(arrays, contents, strict=True):
            if array.tobytes() != old.tobytes():
                np.copyto(array, old)


def _lend_attributes(
    reals: Sequence[dict[str, Any]], tensors: Sequence[Tensor]
) -> Callable[[], Iterator[Any]]:
    """Give each stand-in its tensor's attributes. The result lists calls that repeat changes to them."""
    for real, tensor in zip(reals, tensors, strict=True):
        vars(tensor).update({**real, **vars(tensor)})
    lent = [dict(vars(tensor)) for tensor in tensors]

    def changes() -> Iterator[Any]:
        for real, tensor, old in zip(reals, tensors, lent, strict=True):
            for name in dict.fromkeys([*old, *vars(tensor)]):
                if name not in real and (name in old or compat.is_fake_attribute(name)):
                    continue
                if name not in vars(tensor):
                    yield delattr, tensor, name
                elif name not in old or differ([(0, old[name])], [(0, vars(tensor)[name])]):
                    yield setattr, tensor, name, vars(tensor)[name]

    return changes
