"""A compiled model, with its derivatives inside, as a file that needs no gradgauge."""

import json
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gradgauge.base.objects import pytree
from gradgauge.base.util.files import replace_file
from gradgauge.base.util.seeding import kept_generators
from gradgauge.deploying.exporting import aot_inductor, graph, one_engine
from gradgauge.deploying.exporting.graph import ExportedGraph, Written
from gradgauge.deploying.exporting.judging import judge
from gradgauge.deploying.exporting.trials import Trials
from gradgauge.engines import Engine, find_engine
from gradgauge.errors import UsageError, summarise
from gradgauge.joint.cache.last_call import Example, Modes
from gradgauge.joint.cache.trace_cache import TraceCache

_FORMATS: dict[str, tuple[str, Callable[[ExportedGraph, Any, Mapping[str, str]], Written]]] = {
    ".pt2": ("inductor", aot_inductor.write),
    ".onnx": ("onnxruntime", one_engine.write_onnx),
    ".plan": ("tensorrt", one_engine.write_plan),
}
_PLAN_HEADROOM = 16


def export(trace_cache: TraceCache, path: str | os.PathLike[str], metadata: Mapping[str, Any] | None) -> None:
    path, example = Path(path).expanduser(), trace_cache.last_call
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"Cannot tell the format of {path}. End its name in one of {', '.join(_FORMATS)}.")
    if not path.parent.is_dir() or path.is_dir():
        raise UsageError(f"Cannot write {path}. Give a file in a folder that exists.")
    if isinstance(example, str):
        raise UsageError(
            f"Cannot export: {example}. Call the compiled function once, as it will be deployed."
        )
    texts, (name, write) = _as_text(metadata or {}), _FORMATS[path.suffix.lower()]
    engine = _engine(name, trace_cache.build_cache.engine, example)
    plain = Modes(True, dict.fromkeys(example.modes.autocast), example.modes.default_dtype)
    # A rewritten file needs a branch, which our TensorRT networks do not have.
    options = replace(
        trace_cache.options, dynamic=None, rewrite=trace_cache.options.rewrite and name != "tensorrt"
    )
    with kept_generators(), torch.inference_mode(False), plain.restored():
        exported = graph.trace(trace_cache.fn, example, engine, options)
        written, caveats = _judged(exported, write(exported, engine, texts), engine, path)
    for caveat in caveats:
        warnings.warn(f"{path.name} {caveat}", RuntimeWarning, stacklevel=3)
    try:
        replace_file(path, written.content)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another place for it.") from None


def _as_text(metadata: Mapping[str, Any]) -> dict[str, str]:
    try:
        return {
            str(key): each if isinstance(each, str) else json.dumps(each) for key, each in metadata.items()
        }
    except (TypeError, AttributeError) as error:
        raise UsageError(
            f"Cannot store this metadata ({summarise(error)}). Give a dict of strings, numbers and lists."
        ) from None


def _engine(name: str, own: Engine, example: Example) -> Engine:
    """The compiled function's own engine brings its options."""
    if own.name == name:
        return own
    if name != "tensorrt":
        return find_engine(name)
    shapes = {id(tensor): tensor.shape for tensor in pytree.tensors(example.arguments)}
    largest = max((shapes[key][dim] for key, dim in example.free), default=1)
    return find_engine(name, largest_size=_PLAN_HEADROOM * largest)


def _judged(
    exported: ExportedGraph, written: Written, engine: Engine, path: Path
) -> tuple[Written, list[str]]:
    """The file to keep, and what the user must know of it."""
    trials, suffix, caveats = Trials(exported), path.suffix.lower(), []
    if not trials.takes_common_sizes(written.sizes):
        caveats.append(f"is right only where {written.sizes}, and raises for other sizes.")
    device = next((x.device for x in exported.example if x.is_cuda), torch.device("cpu"))
    if engine.name == "tensorrt" and (why := engine.unavailable(device)):
        return written, [*caveats, f"was built but not judged against eager. {why}"]
    if written.serving and (wider := trials.down_to_one(written.sizes)) != written.sizes:
        with suppress(UsageError):  # a size of 1 broadcasts and is squeezed, so the graph may not hold there
            judge(trials.case, trials.within(wider), widened := written.serving(wider), suffix)
            return widened, caveats
    judge(trials.case, others := trials.within(written.sizes), written, suffix)
    if not (others or caveats):
        caveats.append(
            "was judged only at the traced sizes. If others are needed, compile with dynamic=True."
        )
    return written, caveats
