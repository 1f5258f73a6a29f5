"""What needs no gradient runs in an engine; the rest stays in PyTorch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from gradgauge.backends.base import Backend, Compiled, Evidence
from gradgauge.base import compat
from gradgauge.engines import find_engine
from gradgauge.errors import Unfit
from gradgauge.hybrid import Hybrid

_NO_TRANSFORMS = "the hybrid route leaves everything inside a torch.func transform to PyTorch"


class _Split(Compiled):
    def __init__(self, hybrid: Hybrid) -> None:
        super().__init__(self._call)
        self._hybrid = hybrid

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        if compat.transforms_active():
            raise Unfit(_NO_TRANSFORMS)
        return self._hybrid(*args, **kwargs)

    def evidence(self) -> Evidence:
        return Evidence(self._hybrid.engine_runs, facts=self._hybrid.facts())


class HybridBackend(Backend):
    """Options besides `engine` are the engine's."""

    def __init__(self, engine: str, **options: Any) -> None:
        self.engine = find_engine(engine, **options)

    def unavailable(self, device: torch.device) -> str | None:
        return compat.turned_off(
            "hybrid", *compat.features_of_engine(self.engine.name)
        ) or self.engine.unavailable(device)

    def uses_tf32(self) -> bool | None:
        return self.engine.uses_tf32()

    def compile(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Compiled:
        return _Split(Hybrid(fn, self.engine))

    def compile_transform(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Compiled:
        raise Unfit(_NO_TRANSFORMS)
