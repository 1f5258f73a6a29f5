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
from gradgauge.base.objects.snapshot import Snapshot, is_number
from gradgauge.base.objects.swapping import differ, put, showing, with_stand_ins
from gradgauge.joint.call import CallInputs
from gradgauge.joint.capture.unread import Unread, WasRead, stands_for
from gradgauge.joint.epilogue.aliasing import Lineage
from gradgauge.joint.epilogue.templates import Called, CallEffects, Contents, TemplateBuilder
from gradgauge.joint.ir.lines import naming
from gradgauge.joint.record.interception import GradTracker
from gradgauge.joint.record.substitutes import patched

_thread = threading.local()
_SWITCHES: dict[Callable[[], Any], Callable[[Any], Any]] = {
    torch.is_grad_enabled: torch.set_grad_enabled,
    torch.get_default_dtype: torch.set_default_dtype,
}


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
        read_only: Arrays of which it gets read-only views. Even a write that it undoes then shows.
    """

    allowed: Collection[int] = ()
    reads: list[Unread] = field(default_factory=list)
    read_only: Sequence[np.ndarray] = ()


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
    for array in stand_ins.read_only:
        by_id[id(array)] = array.view()
        by_id[id(array)].flags.writeable = False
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
    arrays = call.arrays
    with showing(places, shown), _restored(arrays) as contents:
        attributes = _lend_attributes([call.own(vars(x)) for x in call.tensors], tensors)
        for tensor, grad in zip(tensors, call.grads or (), strict=False):
            if grad is not None:
                tensor.grad = grad
        ((args, kwargs),) = call.arguments.root
        histories = [tensor.grad_fn for tensor in tensors]
        require_alike = call.twins.require_shared_state_alike if call.twins else _nothing
        require_alike()
        with (
            _switched_back() as switched,
            substituting(),
            patched(function_mode.hooks),
            _quiet_if_repeated(),
            around,
            function_mode,
        ):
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
            (np.copyto, by_id.get(id(x), x), Contents(x.copy()))
            for x, old in zip(arrays, contents, strict=True)
            if x.tobytes() != old.tobytes()
        ]
        stores = tuple((n, builder.entries(places[n])) for n in sorted(changed | with_numbers))
        repeated = [builder.call_of(*parts) for parts in (*calls, *attributes())]
        repeated += _attributes_of_results(builder)
        is_plain = all(len(compat.layers(tensor)) == 1 for tensor in call.tensors)  # outside `torch.func`
        if function_mode.hooks.traced and is_plain:
            written = [x for x, node in zip(tensors, histories, strict=True) if x.grad_fn is not node]
            shown_too = [*written, *(tensor for tensor, _ in function_mode.hooks.tensor_hooks())]
            lineage = Lineage.of([*builder.outputs, *shown_too], function_mode.hooks.edges())
            function_mode.hooks.move_off([*builder.outputs, *written], any(lineage.ancestors.values()))
        effects = CallEffects(
            template,
            stores,
            (*repeated, *(builder.call_of(*parts) for parts in switched)),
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


def _attributes_of_results(builder: TemplateBuilder) -> Iterator[Called]:
    for result in builder.outputs:  # grows, where an attribute holds another tensor
        born_with = vars(result.detach())  # a fake tensor has many
        for name, value in list(vars(result).items()):
            if name not in born_with and not compat.is_fake_attribute(name):
                yield builder.call_of(setattr, result, name, value)


@contextmanager
def _switched_back() -> Iterator[list[tuple[Any, Any]]]:
    """Undoes a bare `torch.set_grad_enabled(True)` or the like. The list gets the calls that repeat it."""
    before, switched = [get() for get in _SWITCHES], list[tuple[Any, Any]]()
    try:
        yield switched
    finally:
        for (get, switch), old in zip(_SWITCHES.items(), before, strict=True):
            if (new := get()) != old:
                switched.append((switch, new))
                switch(old)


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
