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
from gradgauge.base.objects import pytree
from gradgauge.base.util.seeding import seed_everything
from gradgauge.case.model_copy import preserved
from gradgauge.case.prepared import PreparedCase
from gradgauge.steps.call import Call, Series
from gradgauge.steps.interpreter import Interpreter

_NAMES_FILE = "names.json"
_SAVED = "saved"


@dataclass(frozen=True)
class CompiledCopy:
    """A compiled copy of the case.

    Attributes:
        aliases: For each of the case's parameters and buffers, its name in the compiled module.
        seconds: The time that compiling took, apart from what the backend defers to the first call.
    """

    interpreter: Interpreter
    compiled: Compiled
    aliases: dict[str, str]
    seconds: float


def _held(module: torch.nn.Module | None) -> dict[str, Tensor]:
    return dict((*module.named_parameters(), *module.named_buffers())) if module is not None else {}


def _compiled_copy(
    interpreter: Interpreter, backend: Backend, compiled: Compiled, aliases: dict[str, str], seconds: float
) -> CompiledCopy:
    @contextmanager
    def context() -> Iterator[None]:
        with backend.switches(), compiled.watching():
            yield

    def kept_apart() -> dict[str, Tensor]:
        held = _held(compiled.module) if aliases else {}
        return {name: held[alias] for name, alias in aliases.items() if alias in held}

    interpreter = replace(
        interpreter,
        fn=compiled.fn,
        context=context,
        kept_apart=kept_apart,
        follow_mode=compiled.follow_mode,
        own_module=compiled.module,
        is_reference=False,
    )
    return CompiledCopy(interpreter, compiled, aliases, seconds)


def compile_copy(
    prepared: PreparedCase, backend: Backend, first: Call, series: Series | None = None
) -> CompiledCopy:
    """Compile in the state of the first call, as a user would."""
    model_copy = prepared.original.copy()
    interpreter = Interpreter(prepared, model_copy, model_copy.fn)
    transform = series.transform if series else None
    with model_copy.installed():
        example = interpreter.set_up(first).arguments()
        state = model_copy.reach().tensors
        seed_everything(first.seed)
        buffers = {name: tensor for name, tensor in state.items() if not tensor.requires_grad}
        # Tracing runs the function, which must not count as a call.
        with preserved(buffers), backend.switches(), first.grad_mode():
            started = time.perf_counter()
            if transform and transform.around:
                compiled = backend.compile_transform(
                    transform.wrap(model_copy.fn, prepared, model_copy), tuple(pytree.tensors(example))
                )
            else:
                compiled = backend.compile(model_copy.fn, example.args, example.kwargs)
            seconds = time.perf_counter() - started
    compiled_copy = _compiled_copy(interpreter, backend, compiled, _aliases(state, compiled), seconds)
    if transform and not transform.around:
        compiled_copy.interpreter.fn = transform.wrap(compiled.fn, prepared, model_copy)
    return compiled_copy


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


def save(prepared: PreparedCase, backend: Backend, first: Call, folder: Path) -> None:
    if type(backend).load is Backend.load:
        backend.load(folder)  # refuses now, and not after a long compile
    compiled_copy = compile_copy(prepared, backend, first)
    (folder / _SAVED).mkdir()
    with compiled_copy.interpreter.model_copy.installed(), backend.switches():
        compiled_copy.compiled.save(folder / _SAVED)
    (folder / _NAMES_FILE).write_text(json.dumps(compiled_copy.aliases))


def load_copy(prepared: PreparedCase, backend: Backend, folder: Path) -> CompiledCopy:
    model_copy = prepared.original.copy()
    with backend.switches():
        compiled = backend.load(folder / _SAVED)
    aliases = json.loads((folder / _NAMES_FILE).read_text()) or {
        name: name for name in _held(compiled.module)
    }
    return _compiled_copy(Interpreter(prepared, model_copy, model_copy.fn), backend, compiled, aliases, 0.0)
