"""What a saved file holds, and the module that runs it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradgauge.base.objects.snapshot import Same, Slot, Snapshot
from gradgauge.errors import UsageError
from gradgauge.joint.autograd.executable import BuildCache, Stats
from gradgauge.joint.cache.trace_cache import modes
from gradgauge.joint.call import CallInputs
from gradgauge.joint.epilogue.actions import ViewOf
from gradgauge.joint.guards import NotFinite, OtherBranch
from gradgauge.joint.guards.tensors import TensorGuard
from gradgauge.joint.ir.sizes import is_laid_out
from gradgauge.joint.trace import Trace


class SavedModes(NamedTuple):
    """What `modes()` gave."""

    has_gradients: bool
    transforms: int
    autocast: Any
    default_dtype: torch.dtype
    default_device: Any
    deterministic: bool


class SavedCall(NamedTuple):
    """`arguments` are the tokens of their structure and plain values, as `portable` gives them."""

    modes: SavedModes
    arguments: tuple[Any, ...]
    trace: Trace


@dataclass(frozen=True)
class SavedModel:
    """`places` gives each tensor's place among the `objects` of the function's state.

    `numbers` are the values in the state's slots, and `argument_slots` the sets of arguments that are slots.
    `named` has the places of the state's classes and enum members, by which a trace refers to an argument's.
    """

    tensors: list[Tensor]
    names: list[str]
    places: list[int]
    holders: int
    calls: list[SavedCall]
    numbers: Sequence[Any]
    argument_slots: Sequence[frozenset[str]]
    named: Sequence[tuple[str, int]]


def portable(tokens: Any) -> Any:
    """Tokens that mean the same in another process."""

    def plain(token: Any) -> Any:
        if isinstance(token, tuple):
            return tuple(map(plain, token))
        return (
            token.__qualname__
            if isinstance(token, type)
            else repr(token.thing if isinstance(token, Same) else token)
        )

    return plain(tokens)


class Loaded(nn.Module):
    """A saved function. Its parameters and buffers have the original's names."""

    def __init__(self, saved: SavedModel, build_cache: BuildCache) -> None:
        super().__init__()
        self._saved, self._build_cache, self._named = saved, build_cache, dict(saved.named)
        self._homes = [
            self._adopt(name, tensor) for name, tensor in zip(saved.names, saved.tensors, strict=True)
        ]

    @property
    def stats(self) -> Stats:
        return self._build_cache.stats

    def _adopt(self, name: str, tensor: Tensor) -> tuple[nn.Module, str]:
        *folders, last = [part or "_" for part in name.split(".")]
        home: nn.Module = self
        for folder in folders:
            home = home._modules.setdefault(folder, nn.Module())  # type: ignore[assignment]
        while last in home._parameters or last in home._buffers:
            last += "'"
        registry: Any = home._parameters if isinstance(tensor, nn.Parameter) else home._buffers
        registry[last] = tensor
        return home, last

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """A trace that was made for just this kind of call is preferred to one that can be adapted to it."""
        calls = [self._call(args, kwargs, changing) for changing in reversed(self._saved.argument_slots)]
        why, mode = "it takes other arguments, in number, structure or plain values", modes()
        for effort in _Effort:
            for call, tokens in calls:
                for saved_mode, saved_tokens, trace in self._saved.calls:
                    if saved_tokens != tokens:
                        continue
                    drops_gradients = effort >= _Effort.ADAPTED and not mode[0] and saved_mode[1:] == mode[1:]
                    if saved_mode != mode and not drops_gradients:
                        why = "the grad mode, autocast or default dtype differs" if not effort else why
                        continue
                    try:
                        return _run(trace, call, effort, saved_mode != mode)
                    except _Unfit as unfit:
                        why = str(unfit)
        raise UsageError(
            f"The saved model has no graph for this call: {why}. Make such a call before saving."
        )

    def _call(self, args: Any, kwargs: Any, changing: frozenset[str]) -> tuple[CallInputs, tuple[Any, ...]]:
        state = Snapshot(None)
        arguments = Snapshot((args, kwargs), state, changing=changing)
        names = {id(x): portable(x) for x in arguments.objects if isinstance(x, type | Enum)}
        if known := {key: self._named[name] for key, name in names.items() if name in self._named}:
            state.places.update(known)
            arguments = Snapshot((args, kwargs), state, changing=changing)
        tensors = [home._parameters.get(name, home._buffers.get(name)) for home, name in self._homes]
        state.objects = dict(zip(self._saved.places, tensors, strict=True))  # type: ignore[assignment]
        state.holders = [None] * self._saved.holders
        state.slots = [Slot(None, None, (), "", value) for value in self._saved.numbers]
        call = CallInputs(state, arguments, tensors + arguments.tensors, None)  # type: ignore[arg-type]
        return call, portable(tuple(arguments.tokens))


class _Effort(IntEnum):
    """How far a saved trace may be adapted: to other layouts and fewer gradients, and then to any sizes."""

    EXACT = 0
    ADAPTED = 1
    OP_BY_OP = 2


class _Unfit(Exception):
    pass


def _run(trace: Trace, call: CallInputs, effort: _Effort, drops_gradients: bool) -> Any:
    guards = list(map(TensorGuard.of, call.tensors))
    # A copy in another layout will not do for an input that is written or viewed.
    exact = {x.input for x in trace.writes}
    exact |= {x.base for x in trace.epilogue if isinstance(x, ViewOf) and not x.of_output}
    for place, (traced, given) in enumerate(zip(trace.guards.tensors, guards, strict=True)):
        if place in trace.prologue.thawed or (effort and (drops_gradients or traced.requires_grad)):
            given = replace(given, requires_grad=traced.requires_grad)
        if given.order and is_laid_out(call.tensors[place], traced.order):  # apart from dimensions of size 1
            given = replace(given, order=traced.order)
        if effort and place not in exact:
            given = replace(given, order=traced.order, gaps=traced.gaps, is_leaf=traced.is_leaf)
        if what := traced.difference(given):
            raise _Unfit(f"the {what} of {trace.guards.names[place]} differs")
        guards[place] = given
    if (plan := trace.plan(call.tensors, guards, effort is _Effort.OP_BY_OP)) is None:
        raise _Unfit("its sizes differ")
    try:
        return (trace.without_gradients() if drops_gradients else trace).run(
            call, plan, give_up=lambda _: None
        )
    except OtherBranch as branch:
        if branch.__cause__ and trace.graph.executable.program.asserts and not trace.guards.conditions:
            raise branch.__cause__ from None  # no other trace would take this data
        raise _Unfit(
            str(branch) if branch.line or isinstance(branch, NotFinite) else "its sizes differ"
        ) from branch.__cause__
