"""Handing a copy of the case to a backend."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from gradgauge.backends.base import Backend, Compiled
from gradgauge.probes.base import Session
from gradgauge.subject.call import Call
from gradgauge.subject.player import Player, seed_everything
from gradgauge.subject.subject import Subject
from gradgauge.subject.twin import preserved

_NAMES_FILE = "names.json"
_SAVED = "saved"


@dataclass(frozen=True)
class Contender:
    """A compiled copy of the case.

    Attributes:
        aliases: For each of the case's parameters and buffers, its name in the compiled module.
        seconds: The time that compiling took, apart from what the backend defers to the first call.
    """

    player: Player
    compiled: Compiled
    aliases: dict[str, str]
    seconds: float


def _held(module: torch.nn.Module | None) -> dict[str, Tensor]:
    return dict((*module.named_parameters(), *module.named_buffers())) if module is not None else {}


def _contender(
    player: Player, backend: Backend, compiled: Compiled, aliases: dict[str, str], seconds: float
) -> Contender:
    @contextmanager
    def context() -> Iterator[None]:
        with backend.switches(), compiled.watching():
            yield

    def kept_apart() -> dict[str, Tensor]:
        held = _held(compiled.module) if aliases else {}
        return {name: held[alias] for name, alias in aliases.items() if alias in held}

    player = replace(
        player, fn=compiled.fn, context=context, kept_apart=kept_apart, follow_mode=compiled.follow_mode
    )
    return Contender(player, compiled, aliases, seconds)


def compile_copy(
    subject: Subject, backend: Backend, first: Call, session: Session | None = None
) -> Contender:
    """Compile in the state of the first call, as a user would."""
    twin = subject.original.copy()
    player = Player(subject, twin, twin.fn)
    wrap = session.wrap if session else None
    with twin.installed():
        example = player.set_up(first).arguments()
        state = twin.reach().tensors
        seed_everything(first.seed)
        buffers = {name: tensor for name, tensor in state.items() if not tensor.requires_grad}
        # Tracing runs the function, which must not count as a call.
        with preserved(buffers), backend.switches(), first.grad_mode():
            started = time.perf_counter()
            if session and wrap and session.compile_wrapped:
                compiled = backend.compile_transform(wrap(twin.fn), example.args)
            else:
                compiled = backend.compile(twin.fn, example.args, example.kwargs)
            seconds = time.perf_counter() - started
    contender = _contender(player, backend, compiled, _aliases(state, compiled), seconds)
    if session and wrap and not session.compile_wrapped:
        contender.player.fn = wrap(compiled.fn)
    return contender


def _aliases(state: dict[str, Tensor], compiled: Compiled) -> dict[str, str]:
    """Match by memory, since tracers rename; and by name, for a backend that copies."""

    def place(tensor: Tensor) -> object:
        return (
            (tensor.data_ptr(), tensor.shape)
            if tensor.layout == torch.strided and tensor.numel()
            else id(tensor)
        )

    held = _held(compiled.module)
    by_place = {place(tensor): alias for alias, tensor in held.items()}
    matches = {name: by_place.get(place(tensor), name) for name, tensor in state.items()}
    return {name: alias for name, alias in matches.items() if alias in held}


def save(subject: Subject, backend: Backend, first: Call, folder: Path) -> None:
    if type(backend).load is Backend.load:
        backend.load(folder)  # refuses now, and not after a long compile
    contender = compile_copy(subject, backend, first)
    (folder / _SAVED).mkdir()
    with contender.player.twin.installed(), backend.switches():
        contender.compiled.save(folder / _SAVED)
    (folder / _NAMES_FILE).write_text(json.dumps(contender.aliases))


def load_copy(subject: Subject, backend: Backend, folder: Path) -> Contender:
    twin = subject.original.copy()
    with backend.switches():
        compiled = backend.load(folder / _SAVED)
    aliases = json.loads((folder / _NAMES_FILE).read_text()) or {
        name: name for name in _held(compiled.module)
    }
    return _contender(Player(subject, twin, twin.fn), backend, compiled, aliases, 0.0)
