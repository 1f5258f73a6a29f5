"""The engine. It imports ONNX Runtime only when used, so that it can say that the extra is missing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

import torch
from torch.fx import GraphModule, Node

from gradgauge.base.util.names import resolve
from gradgauge.engines.segmented import Plan, SegmentedEngine
from gradgauge.engines.segmented.chain import Run
from gradgauge.errors import UsageError

_LIBRARIES = ("onnx", "onnxruntime", "onnxscript")
_SETTINGS = ("threads", "optimization")
OPTIMIZATIONS = ("none", "basic", "extended", "all")


class OnnxRuntimeEngine(SegmentedEngine):
    """Settings: `threads` (by default as many as torch uses) and `optimization` (by default `all`)."""

    name = "onnxruntime"
    symbolic = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        _check(self.settings)

    def missing_library(self) -> str | None:
        missing = [name for name in _LIBRARIES if find_spec(name) is None]
        return (
            f'{missing[0]} is not installed. Install it with: pip install "gradgauge[onnx]"'
            if missing
            else None
        )

    def unavailable(self, device: torch.device) -> str | None:
        if device.type != "cpu":
            return f"The onnxruntime engine runs on the CPU, not on {device.type}. Use the CPU, or TensorRT."
        return self.missing_library()

    def identity(self) -> str:
        return f"{super().identity()}{[_version(name) for name in _LIBRARIES]}{torch.get_num_threads()}"

    @contextmanager
    def library(self) -> Iterator[None]:
        if reason := self.missing_library():
            raise UsageError(reason)
        yield

    def lacks(self, node: Node) -> str | None:
        from gradgauge.engines.onnxruntime.support import lacks

        return lacks(node)

    def convert(self, segment: GraphModule, settings: Mapping[str, Any]) -> Plan:
        from gradgauge.engines.onnxruntime.session import planned
        from gradgauge.engines.onnxruntime.translation import translate

        _check(settings)
        threads = settings.get("threads", torch.get_num_threads())
        return planned(translate(segment, threaded=threads > 1), segment, {**settings, "threads": threads})

    def open(self, plan: Plan) -> Run:
        from gradgauge.engines.onnxruntime.session import Session

        return Session(plan)


def _check(settings: Mapping[str, Any]) -> None:
    for name in settings:
        if name not in _SETTINGS:
            raise UsageError(f"ONNX Runtime has no setting {name!r}. Choose from: {', '.join(_SETTINGS)}.")
    resolve("optimization", str(settings.get("optimization", "all")), OPTIMIZATIONS)
    threads = settings.get("threads", 1)
    if not isinstance(threads, int) or threads < 1:
        raise UsageError(f"threads cannot be {threads!r}. Give 1 or more.")


def _version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None
