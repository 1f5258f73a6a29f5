"""Call the user's function on fake tensors or copies, then restore its Python state."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradgauge.joint.frontend.output_spec import Entries, Known, Template, TemplateBuilder
from gradgauge.joint.record.interception import GradSpy
from gradgauge.objects import holders, snapshot
from gradgauge.objects.snapshot import Snapshot
from gradgauge.objects.swapping import differ, showing, with_stand_ins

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


@dataclass(slots=True)
class CallInputs:
    """Everything that one call can read. `grads` holds the `.grad` of the first tensors, if they matter."""

    state: Snapshot
    arguments: Snapshot
    tensors: list[Tensor]
    grads: list[Tensor | None] | None

    @property
    def holders(self) -> list[Any]:
        return self.state.holders + self.arguments.holders

    def names(self, parameters: Sequence[str] = ()) -> list[str]:
        """Each tensor's name. `parameters` names the positional arguments."""
        names = list(map(snapshot.name_of, self.state.paths))
        for path in self.arguments.paths:
            names.append(argument_name(path, parameters, names))
        return names


def argument_name(path: snapshot.Path, parameters: Sequence[str], tensors: Sequence[str] = ()) -> str:
    kind, first, *rest = (snapshot.name_of(path) + ".").split(".")
    if kind == "grads":
        return f"{tensors[int(first)]}.grad" if first and int(first) < len(tensors) else "a .grad"
    if kind == "0" and first:
        first = parameters[int(first)] if int(first) < len(parameters) else f"args.{first}"
    return ".".join([first, *rest]).rstrip(".") or "the arguments"


@dataclass(frozen=True)
class CallEffects:
    """What a call returns, and the new contents of each holder that it changes."""

    result: Template
    stores: tuple[tuple[int, Entries], ...]


@dataclass(frozen=True)
class CallResult:
    """`left` is what the state's holders held when the function returned."""

    effects: CallEffects
    outputs: list[Tensor]
    left: list[holders.Items]


def call_with_tensors(call: CallInputs, stand_ins: Sequence[Tensor], spy: GradSpy) -> CallResult:
    by_id = {id(real): stand_in for real, stand_in in zip(call.tensors, stand_ins, strict=True)}
    places = call.holders
    shown = with_stand_ins(places, by_id)
    known = {
        id(by_id.get(id(thing), thing)): Known(side, place)
        for side, found in enumerate((call.state, call.arguments))
        for place, thing in enumerate(found.objects)
    }
    with showing(places, shown):
        for real, stand_in in zip(call.tensors, stand_ins, strict=True):
            vars(stand_in).update({**vars(real), **vars(stand_in)})
        for tensor, grad in zip(stand_ins, call.grads or (), strict=False):
            if grad is not None:
                tensor.grad = grad
        ((args, kwargs),) = call.arguments.root
        with substituting(), spy:
            result = call.state.root[0](*args, **kwargs)
        if call.grads is not None:
            call.grads[:] = [
                tensor.grad if tensor.is_leaf else None for tensor in stand_ins[: len(call.grads)]
            ]
        builder = TemplateBuilder(known, getattr(spy, "numbers", {}))
        template = builder.template_of(result)
        changed = [n for n, holder in enumerate(places) if differ(holders.items(holder), shown[n])]
        stores = tuple((n, builder.entries(places[n])) for n in changed)
        return CallResult(
            CallEffects(template, stores), builder.outputs, list(map(holders.items, call.state.holders))
        )
