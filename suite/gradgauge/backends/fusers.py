"""TorchScript's four fusers, set up so that they really fuse.

`torch.jit.fuser()` alone fuses nothing on current CPU builds, and the forward graph does not show
whether a fused kernel ran. The switches are in each backend's YAML; the proof comes from the profiler.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import torch

from gradgauge.backends import jit_internals
from gradgauge.backends.base import Evidence
from gradgauge.backends.recipe import Recipe
from gradgauge.backends.torchscript import Script, Scripted
from gradgauge.util.machine import missing_cpp_compiler

_FUSED_KERNELS = ("fused_", "FusionGroup", "prim::FusionGroup", "CudaFusionGroup", "LlgaPartition")


class _Fused(Scripted):
    forward_kernels = backward_kernels = backward_graphs = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        with torch.autograd.profiler.profile(use_kineto=True) as profile:
            yield
        assert profile.kineto_results is not None
        events = [
            (event.name(), event.start_ns(), event.end_ns()) for event in profile.kineto_results.events()
        ]
        backwards = [
            (start, end) for name, start, end in events if name.endswith("DifferentiableGraphBackward")
        ]
        self.backward_graphs += len(backwards)
        for name, start, _ in events:
            if name.startswith(_FUSED_KERNELS):
                in_backward = any(begin <= start <= end for begin, end in backwards)
                self.backward_kernels += in_backward
                self.forward_kernels += not in_backward

    def evidence(self) -> Evidence:
        backward = self.backward_kernels if self.backward_graphs else None
        return Evidence(self.forward_kernels, backward, super().evidence().facts)


class Fuser(Script):
    compiled = _Fused

    def __init__(self, switches: Mapping[str, bool]) -> None:
        self._switches = dict(switches)

    def unavailable(self, device: torch.device) -> str | None:
        if self._switches.get("nvfuser"):
            if not jit_internals.has_nvfuser():
                return f"torch {torch.__version__} has no nvFuser in TorchScript. Use fuser_nnc or inductor."
            return None if device.type == "cuda" else "nvFuser runs only on a GPU. Use device=cuda."
        if self._switches.get("onednn") and not (
            device.type == "cpu" and torch.backends.mkldnn.is_available()
        ):
            return "The oneDNN fuser needs the CPU and a torch built with oneDNN. Use device=cpu."
        return (
            missing_cpp_compiler() if self._switches.get("legacy_on_cpu") and device.type == "cpu" else None
        )

    def switches(self) -> AbstractContextManager[object]:
        return jit_internals.switched(self._switches)

    def recipe(self) -> Recipe:
        unfused = super().recipe()
        setup = jit_internals.as_source(self._switches)
        return replace(unfused, stage="fuser", setup=setup, earlier=(*unfused.earlier, unfused))
