"""`torch.compiler.precompile`: one call is captured into files, and every call is served from them."""

import inspect
import pickle
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from gradgauge.backends.base import Backend, Compiled, Evidence, lacking
from gradgauge.backends.dynamo import forget_compiled_frames, refusal_to_retain
from gradgauge.backends.profiling import KernelRuns
from gradgauge.base import compat
from gradgauge.base.util.machine import missing_cpp_compiler
from gradgauge.errors import Unfit, summarise

_ARTIFACT, _CACHE, _MODEL = "artifact.py", "artifact.cache", "model.pt"
_precompile: Any = getattr(torch.compiler, "precompile", None)


def _entry(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An artifact starts from a function that can be imported, and takes the model as an argument."""
    return fn(*args, **kwargs)


class _Served(Compiled):
    def __init__(
        self, model: Callable[..., Any], folder: Path, module: torch.nn.Module | None = None
    ) -> None:
        forget_compiled_frames()  # an artifact is refused beside the capture that made it
        runnable = _precompile.load(folder / _ARTIFACT, folder / _CACHE)
        super().__init__(lambda *args, **kwargs: runnable(model, args, kwargs), module)
        self._model = model
        self._files = {name: (folder / name).read_bytes() for name in (_ARTIFACT, _CACHE)}
        self._runs = KernelRuns(("## Call CompiledFxGraph",), "CompiledFunctionBackward")

    def watching(self) -> AbstractContextManager[object]:
        return self._runs.counting()

    def evidence(self) -> Evidence:
        fallback = None if self._runs.forward else "Dynamo gave up on the function while it was captured"
        return Evidence(self._runs.forward, self._runs.backward, fallback=fallback)

    def save(self, folder: Path) -> None:
        """An artifact holds no weights, so the model is saved beside it."""
        if not (isinstance(self._model, torch.nn.Module) or inspect.isfunction(self._model)):
            raise Unfit("an artifact needs its model, so the case must be a module or a plain function")
        try:
            torch.save(self._model, folder / _MODEL)
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
            raise Unfit(
                f"an artifact needs its model, which cannot be pickled ({summarise(error)})"
            ) from None
        for name, content in self._files.items():
            (folder / name).write_bytes(content)


class Precompile(Backend):
    """Takes the `dynamic` of the default tracer, and Inductor's `mode` or `options`."""

    def __init__(
        self, dynamic: bool | None = None, mode: str | None = None, options: Mapping[str, Any] | None = None
    ) -> None:
        self._dynamic, self._mode, self._options = dynamic, mode, dict(options) if options else None

    def unavailable(self, device: torch.device) -> str | None:
        if _precompile is None:
            return lacking("torch.compiler.precompile", "precompile", "2.16")
        if not hasattr(_precompile, "DynamoTracer"):  # its make_fx tracer captures only whole steps
            return lacking("precompile whose results can be differentiated", "precompile", "2.16")
        return compat.turned_off("precompile") or (missing_cpp_compiler() if device.type == "cpu" else None)

    def compile(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Compiled:
        forget_compiled_frames()
        with tempfile.TemporaryDirectory(prefix="gradgauge-") as folder:
            with _precompile.capture(
                _entry,
                artifact_path=Path(folder, _ARTIFACT),
                cache_path=Path(folder, _CACHE),
                tracer=_precompile.DynamoTracer(dynamic=self._dynamic),
                mode=self._mode,
                options=self._options,
            ) as capture:
                capture(fn, args, dict(kwargs))
            return _Served(fn, Path(folder))

    def load(self, folder: Path) -> Compiled:
        model = torch.load(folder / _MODEL, weights_only=False)
        return _Served(model, folder, model if isinstance(model, torch.nn.Module) else None)

    def excuse(self, error: Exception) -> str | None:
        return refusal_to_retain(error)
