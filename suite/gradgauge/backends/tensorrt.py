"""Torch-TensorRT as users call it, to show what happens to their gradient."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from gradgauge.backends.base import Backend, Compiled, Evidence
from gradgauge.backends.dynamo import forget_compiled_frames, patient_dynamo
from gradgauge.backends.recipe import Recipe
from gradgauge.engines.tensorrt import TensorRTEngine, stand_ins

_ENGINE_OP = "tensorrt::execute_engine"


class _Profiled(Compiled):
    """A failed build, or too small a graph, comes back unconverted. Only the profiler can tell."""

    runs = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            yield
        self.runs += sum(event.name.startswith(_ENGINE_OP) for event in profile.events())

    def evidence(self) -> Evidence:
        return Evidence(self.runs)


class TensorRTBackend(Backend):
    """`torch.compile(fn, backend="tensorrt")`. Options are Torch-TensorRT's own."""

    traces_with_dynamo = True

    def __init__(self, **options: Any) -> None:
        self.options = options

    def unavailable(self, device: torch.device) -> str | None:
        return TensorRTEngine().unavailable(device)

    def switches(self) -> AbstractContextManager[object]:
        return patient_dynamo()

    def uses_tf32(self) -> bool:
        return not self.options.get("disable_tf32")

    def compile(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Compiled:
        forget_compiled_frames()
        # Importing the library registers the backend.
        with stand_ins.torch_tensorrt():
            return _Profiled(torch.compile(fn, backend="tensorrt", dynamic=False, options=dict(self.options)))

    def recipe(self) -> Recipe:
        call = f"torch.compile(model, backend='tensorrt', dynamic=False, options={self.options!r})"
        traced = Recipe("trace (Dynamo)", "torch.compile(model, backend='eager', dynamic=False)")
        return Recipe("code generation (Torch-TensorRT)", call, ("import torch_tensorrt",), earlier=(traced,))
