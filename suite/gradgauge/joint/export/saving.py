"""A compiled function as one file that runs without its source."""

import io
import os
import pickle
import sys
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from enum import Enum, IntEnum
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from gradgauge.engines import Engine
from gradgauge.errors import UsageError, is_user_file, summarise
from gradgauge.joint.autograd.disk import source_digest
from gradgauge.joint.autograd.executable import BuildCache, Executable, Stats
from gradgauge.joint.autograd.function import GraphFunction, alone
from gradgauge.joint.export import format_1
from gradgauge.joint.frontend.output_spec import Known, parts_of
from gradgauge.joint.frontend.substitute import CallInputs
from gradgauge.joint.frontend.trace import GuardedTrace, OtherBranch, TensorGuard
from gradgauge.joint.guards.trace_cache import TraceCache, modes
from gradgauge.objects.snapshot import Same, Slot, Snapshot, is_number, name_of
from gradgauge.util.files import replace_file

_FORMAT = 2


@dataclass(frozen=True)
class _Saved:
    """`places` gives each tensor's place among the `objects` of the function's state.

    `numbers` are the values in the state's slots, and `argument_slots` the sets of arguments that are slots.
    `named` has the places of the state's classes and enum members, by which a trace refers to an argument's.
    """

    tensors: list[Tensor]
    names: list[str]
    places: list[int]
    holders: int
    traces: list[tuple[tuple[Any, ...], GuardedTrace]]
    numbers: Sequence[Any] = ()
    argument_slots: Sequence[frozenset[str]] = (frozenset(),)
    named: Sequence[tuple[str, int]] = ()


def _portable(tokens: Any) -> Any:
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


def _complete(function: GraphFunction) -> GraphFunction:
    """Trace the backward of all outputs together and of each alone, as far as they exist."""
    if function.wrt:
        request = function.default_request()
        singles = [alone(request, place) for place, flag in enumerate(function.differentiable) if flag]
        for wanted in (request, *singles):
            with suppress(RuntimeError, UsageError):
                function.backward(wanted)
    return function.without_source()


def _without_source(trace: GuardedTrace) -> GuardedTrace:
    return replace(trace, function=_complete(trace.function), check=None, ambient=None)


def save(trace_cache: TraceCache, path: str | os.PathLike[str]) -> None:
    state = trace_cache.look((), {})[0]
    found = state.snapshot
    traces = [(key, trace) for key, some in state.family.traces.items() for trace in some if not key[0][1]]
    traces.sort(key=lambda pair: not pair[1].is_current())  # a loaded model takes the first that fits
    if not traces:
        raise UsageError(
            "There is nothing to save yet. Call the compiled function once, in the mode to deploy."
        )
    places = [found.places[id(tensor)] for tensor in found.tensors]
    for _, trace in traces:
        known = [part for part in parts_of(trace.effects) if isinstance(part, Known)]
        stores = any(place < len(found.holders) for place, _ in trace.effects.stores)
        limits = {0: places, 2: range(len(found.slots), sys.maxsize)}
        uses_state = any(
            part.snapshot in limits and part.place not in limits[part.snapshot] for part in known
        )
        if trace_cache.uses_grads or stores or uses_state:
            raise UsageError(
                "A function that changes .grad, or stores or returns its own Python state, cannot be saved. "
                "Save one that returns its results."
            )
    saved = _Saved(
        [
            nn.Parameter(x.data, x.requires_grad)
            if isinstance(x, nn.Parameter)
            else x.detach().requires_grad_(x.requires_grad)
            for x in found.tensors
        ],
        list(map(name_of, found.paths)),
        places,
        len(found.holders),
        [((key[0], _portable(key[1])), _without_source(trace)) for key, trace in traces],
        [slot.value if is_number(slot.value) else None for slot in found.slots],
        list(trace_cache.argument_slots),
        [(_portable(x), place) for place, x in enumerate(found.objects) if isinstance(x, type | Enum)],
    )
    engine, archive = trace_cache.build_cache.engine, io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("format", f"{_FORMAT} {_release()}")
        files.writestr("engine", cloudpickle.dumps((engine, _identity(engine))))
        files.writestr("model", _dumps(saved))
    try:
        replace_file(Path(path).expanduser(), archive.getvalue())
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Give a file in a folder that exists."
        ) from None


def _identity(engine: Engine) -> str:
    return source_digest() + engine.identity()


def _release() -> str:
    return ".".join(torch.__version__.split(".")[:2])


def _dumps(saved: _Saved) -> bytes:
    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, thing: Any) -> Any:
            if type(thing) is str and thing.endswith(".py") and os.path.isabs(thing):
                return [Path(thing).name]  # no folder of this machine's goes into the file
            if isinstance(thing, torch.memory_format):  # pickle would look for it in the wrong module
                return str(thing).removeprefix("torch.")
            return (thing.program, thing.visible, thing.stored()) if isinstance(thing, Executable) else None

    kinds = {getattr(part, "kind", None) for _, trace in saved.traces for part in parts_of(trace.effects)}
    homes = {sys.modules.get(kind.__module__) for kind in kinds if kind}
    buffer = io.BytesIO()
    with ExitStack() as stack:
        for home in homes - {None}:  # a result's class of the user's own travels in the file
            known = home.__name__ in cloudpickle.list_registry_pickle_by_value()  # type: ignore[union-attr]
            if is_user_file(getattr(home, "__file__", None) or "<frozen") and not known:
                cloudpickle.register_pickle_by_value(home)
                stack.callback(cloudpickle.unregister_pickle_by_value, home)
        Pickler(buffer).dump(saved)
    return buffer.getvalue()


class Loaded(nn.Module):
    """A saved function. Its parameters and buffers have the original's names."""

    def __init__(self, saved: _Saved, build_cache: BuildCache) -> None:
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
                for (saved_mode, saved_tokens), trace in self._saved.traces:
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
        names = {id(x): _portable(x) for x in arguments.objects if isinstance(x, type | Enum)}
        if known := {key: self._named[name] for key, name in names.items() if name in self._named}:
            state.places.update(known)
            arguments = Snapshot((args, kwargs), state, changing=changing)
        tensors = [home._parameters.get(name, home._buffers.get(name)) for home, name in self._homes]
        state.objects = dict(zip(self._saved.places, tensors, strict=True))  # type: ignore[assignment]
        state.holders = [None] * self._saved.holders
        state.slots = [Slot(None, None, (), "", value) for value in self._saved.numbers]
        call = CallInputs(state, arguments, tensors + arguments.tensors, None)  # type: ignore[arg-type]
        return call, _portable(tuple(arguments.tokens))


class _Effort(IntEnum):
    """How far a saved trace may be adapted: to other layouts and fewer gradients, and then to any sizes."""

    EXACT = 0
    ADAPTED = 1
    OP_BY_OP = 2


class _Unfit(Exception):
    pass


def _run(trace: GuardedTrace, call: CallInputs, effort: _Effort, drops_gradients: bool) -> Any:
    guards = list(map(TensorGuard.of, call.tensors))
    for place, (traced, given) in enumerate(zip(trace.guards, guards, strict=True)):
        if place in trace.thawed or (effort and (drops_gradients or traced.requires_grad)):
            given = replace(given, requires_grad=traced.requires_grad)
        if effort and place not in trace.layout_matters:
            given = replace(given, order=traced.order, gaps=traced.gaps, is_leaf=traced.is_leaf)
        if what := traced.difference(given):
            raise _Unfit(f"the {what} of {trace.names[place]} differs")
        guards[place] = given
    if (plan := trace.plan(call.tensors, guards, effort is _Effort.OP_BY_OP)) is None:
        raise _Unfit("its sizes differ")
    if drops_gradients:
        trace = replace(trace, function=trace.function.without_gradients(), thawed=(), differentiated=())
    try:
        return trace.run(call, plan)
    except OtherBranch as branch:
        raise _Unfit(str(branch) if branch.line else "its sizes differ") from branch.__cause__


def load(path: str | os.PathLike[str]) -> Loaded:
    """Read what a compiled function's `save` wrote. The file holds code: load only one that you trust."""
    try:
        with zipfile.ZipFile(Path(path).expanduser()) as files:
            written, engine_file, model_file = map(files.read, ("format", "engine", "model"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Give a file that `save` wrote.") from None
    except (zipfile.BadZipFile, KeyError):
        raise UsageError(f"{path} is damaged or is no saved model. Give a file that `save` wrote.") from None
    if written.decode() not in (f"{number} {_release()}" for number in range(1, _FORMAT + 1)):
        raise UsageError(
            f"{path} has format and torch release {written.decode()}, and this is {_FORMAT} {_release()}. "
            "Save it again with these."
        )

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return format_1.renamed_class(module, name) or super().find_class(module, name)

        def persistent_load(self, saved: Any) -> Any:
            if isinstance(saved, str):
                return getattr(torch, saved)
            if isinstance(saved, list):
                return saved[0]
            program, visible, stored = saved
            executable = build_cache.executable(program, visible)
            executable.brought = stored if identity == _identity(engine) else []  # or it is built again
            return executable

    engine: Engine
    try:
        engine, identity = pickle.loads(engine_file)
        build_cache = BuildCache(engine)
        return Loaded(Unpickler(io.BytesIO(model_file)).load(), build_cache)
    except (ImportError, AttributeError, RuntimeError) as error:
        raise UsageError(
            f"Cannot load {path}: {summarise(error)}. Load it where that is available."
        ) from error
