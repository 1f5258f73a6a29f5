"""Engines: each runs one functional ATen graph and knows nothing of autograd."""

from importlib import import_module
from typing import Any

from gradgauge.base.util.names import resolve
from gradgauge.engines.base import Built, Engine
from gradgauge.errors import UsageError

__all__ = ["Built", "Engine", "find_engine"]

# Imported on first use: an engine's library may be missing or slow to load.
_HOMES = {
    "eager": "EagerEngine",
    "inductor": "InductorEngine",
    "onnxruntime": "OnnxRuntimeEngine",
    "tensorrt": "TensorRTEngine",
}


def find_engine(engine: str | Engine, **options: Any) -> Engine:
    """The engine of this name, made with `options`. An `Engine` stands for itself."""
    if isinstance(engine, Engine) and not options:
        return engine
    if not isinstance(engine, str):
        raise UsageError(
            f"An engine is a name with options, or an Engine without, not {type(engine).__name__}. "
            f"Choose from: {', '.join(_HOMES)}."
        )
    name = resolve("engine", engine, _HOMES)
    kind = getattr(import_module(f"{__name__}.{name}"), _HOMES[name])
    try:
        return kind(**options)
    except TypeError as error:
        raise UsageError(f"The {name} engine refuses the options {options}: {error}.") from None
