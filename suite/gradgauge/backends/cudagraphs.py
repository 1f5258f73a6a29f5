"""`torch.compile(mode="reduce-overhead")`, which adds CUDA graphs, on a model or on the recipe's trace."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from gradgauge.backends.base import Compiled, Evidence
from gradgauge.backends.dynamo import TorchCompile
from gradgauge.backends.make_fx_inductor import MakeFxInductor
from gradgauge.base import compat


def _uses_cuda_graphs() -> bool:
    """A GPU gets a manager when its first graph runs, and loses it when Dynamo is reset."""
    from torch._inductor import cudagraph_trees

    gpus = range(torch.cuda.device_count())
    return any(cudagraph_trees.get_manager(gpu, create_if_none_exists=False) for gpu in gpus)


class _Captured(Compiled):
    """Inductor quietly leaves CUDA graphs out where it cannot use them, as for a changed input."""

    def __init__(self, plain: Compiled) -> None:
        super().__init__(plain.fn)
        self._plain = plain
        self._captured = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._plain.watching():
            yield
        self._captured = self._captured or _uses_cuda_graphs()

    def evidence(self) -> Evidence:
        found = self._plain.evidence()
        assert found is not None
        found = replace(found, facts={**found.facts, "cuda_graphs": self._captured})
        return found if self._captured else replace(found, forward=0, backward=0)


class _Capturing(TorchCompile):
    without: str

    def unavailable(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return (
                f"CUDA graphs need an NVIDIA GPU, and this case is on the {device.type}. Use {self.without}."
            )
        return compat.turned_off("dynamo", "cudagraphs")

    def compile(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Compiled:
        return _Captured(super().compile(fn, args, kwargs))


class CudaGraphs(_Capturing):
    without = "inductor"

    def __init__(self, mode: str = "reduce-overhead", **options: Any) -> None:
        super().__init__("inductor", mode=mode, **options)


class MakeFxCudaGraphs(_Capturing, MakeFxInductor):
    without = "make_fx_inductor"
