"""A compiled function as one file that runs without its source.

The file is a zip archive. `format` has the format's number and the release of torch that wrote it.
`model.json` has the engine and the model, as `schema.py` describes them. `tensors.pt` has the weights and
constants, and `attached/` the engine's builds and any class or function of the user's that a result holds.
"""

import hashlib
import io
import json
import os
import pickle
import sys
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradgauge.base import compat
from gradgauge.base.objects.snapshot import is_number, name_of
from gradgauge.base.util.files import replace_file
from gradgauge.engines import Engine, find_engine
from gradgauge.errors import UsageError, summarise
from gradgauge.joint.autograd.disk import source_digest
from gradgauge.joint.autograd.executable import BuildCache
from gradgauge.joint.autograd.function import GraphFunction, alone
from gradgauge.joint.cache.trace_cache import TraceCache
from gradgauge.joint.epilogue.actions import GuardBackward
from gradgauge.joint.epilogue.templates import Known, parts_of
from gradgauge.joint.saved import pickled, schema, upgrades
from gradgauge.joint.saved.attachments import Attachments
from gradgauge.joint.saved.loaded import Loaded, SavedCall, SavedModel, SavedModes, portable
from gradgauge.joint.trace import Trace

_FORMAT = 3
_DAMAGE = (zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, EOFError, KeyError, TypeError, ValueError)


def _complete(function: GraphFunction) -> GraphFunction:
    """Trace the backward of all outputs together and of each alone, as far as they exist."""
    if function.wrt:
        request = function.default_request()
        singles = [alone(request, place) for place, flag in enumerate(function.differentiable) if flag]
        for wanted in (request, *singles):
            with suppress(RuntimeError, UsageError):
                function.backward(wanted)
    return function.without_source()


def _without_source(trace: Trace) -> Trace:
    """The state that a backward reads is not saved, so it cannot change."""
    epilogue = tuple(replace(x, reads=()) if isinstance(x, GuardBackward) else x for x in trace.epilogue)
    return Trace(trace.guards, trace.prologue, _complete(trace.graph), epilogue)


def _model(trace_cache: TraceCache) -> SavedModel:
    state = trace_cache.look((), {})[0]
    found = state.snapshot
    traces = [(key, trace) for key, some in state.family.traces.items() for trace in some if not key[0][1]]
    traces.sort(key=lambda pair: bool(pair[1].guards.stale()))  # a loaded model takes the first that fits
    if not traces:
        raise UsageError(
            "There is nothing to save yet. Call the compiled function once, in the mode to deploy."
        )
    places = [found.places[id(tensor)] for tensor in found.tensors]
    for _, trace in traces:
        known = [part for part in parts_of(trace.epilogue) if isinstance(part, Known)]
        stores = any(place < len(found.holders) for place in trace.stored)
        limits = {0: places, 2: range(len(found.slots), sys.maxsize)}
        uses_state = any(
            part.snapshot in limits and part.place not in limits[part.snapshot] for part in known
        )
        if trace_cache.uses_grads or stores or uses_state:
            raise UsageError(
                "A function that changes .grad, or stores or returns its own Python state, cannot be saved. "
                "Save one that returns its results."
            )
    return SavedModel(
        [
            x if isinstance(x, nn.Parameter) else x.detach().requires_grad_(x.requires_grad)
            for x in found.tensors
        ],
        list(map(name_of, found.paths)),
        places,
        len(found.holders),
        [SavedCall(SavedModes(*key[0]), portable(key[1]), _without_source(trace)) for key, trace in traces],
        [slot.value if is_number(slot.value) else None for slot in found.slots],
        list(trace_cache.argument_slots),
        [(portable(x), place) for place, x in enumerate(found.objects) if isinstance(x, type | Enum)],
    )


def save(trace_cache: TraceCache, path: str | os.PathLike[str]) -> None:
    engine, attachments, archive = trace_cache.build_cache.engine, Attachments(), io.BytesIO()
    is_ours = type(engine).__module__.startswith("gradgauge.engines.")
    parts = {
        "engine": engine.name if is_ours else engine,
        "options": _options(vars(engine)) if is_ours else {},
        "built_by": _identity(engine),
        "model": _model(trace_cache),
    }
    document = {"is": "file", **{name: schema.written(part, attachments) for name, part in parts.items()}}
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("format", f"{_FORMAT} {_release()}")
        files.writestr("model.json", json.dumps(document, allow_nan=False), zipfile.ZIP_DEFLATED)
        for name, content in attachments.entries():
            files.writestr(name, content)
    try:
        replace_file(Path(path).expanduser(), archive.getvalue())
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Give a file in a folder that exists."
        ) from None


def load(path: str | os.PathLike[str]) -> Loaded:
    """Read what a compiled function's `save` wrote. The file holds code: load only one that you trust."""
    compat.require("compile")
    try:
        with zipfile.ZipFile(Path(path).expanduser()) as files:
            return _opened({name: files.read(name) for name in files.namelist()})
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Give a file that `save` wrote.") from None
    except UsageError as error:
        raise UsageError(f"Cannot load {path}: {error}") from None
    except (ImportError, AttributeError, RuntimeError) as error:
        raise UsageError(
            f"Cannot load {path}: {summarise(error)}. Load it where that is available."
        ) from error
    except _DAMAGE as error:
        raise UsageError(f"{path} is damaged or is no saved model. Give a file that `save` wrote.") from error


def _opened(entries: Mapping[str, bytes]) -> Loaded:
    number, attachments = int(entries["format"].partition(b" ")[0]), Attachments(entries)
    if number > _FORMAT:
        raise UsageError(
            f"it has format {number}, and this gradgauge reads up to {_FORMAT}. Upgrade gradgauge."
        )
    if number < _FORMAT:
        name, attributes = pickled.engine(entries["engine"])
        options, built_by, model = _options(attributes), None, pickled.model(entries["model"])
    else:
        file = json.loads(entries["model.json"], object_hook=schema.Record.of).fields
        name, options = schema.Reader(attachments)([file["engine"], file["options"]])
        built_by, model = file["built_by"], file["model"]
    engine = find_engine(name, **upgrades.current_options(name, options))
    build_cache = BuildCache(engine)
    build_cache.decompositions()  # which registers the ops of the engine's own that they wrote
    return Loaded(schema.Reader(attachments, build_cache, built_by == _identity(engine))(model), build_cache)


def _options(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that make an engine with these attributes."""
    own = {name: value for name, value in attributes.items() if name != "settings"}
    return {**own, **attributes.get("settings", {})}


def _identity(engine: Engine) -> str:
    return hashlib.sha256(f"{source_digest()}{torch.__version__}{engine.identity()}".encode()).hexdigest()


def _release() -> str:
    return ".".join(torch.__version__.split(".")[:2])
