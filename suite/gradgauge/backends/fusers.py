"""TorchScript's four fusers, set up so that they really fuse.

`torch.jit.fuser()` alone fuses nothing on current CPU builds, and the forward graph does not show
whether a fused kernel ran. The switches are in each backend's YAML; the proof comes from the profiler.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property

import torch

from gradgauge.backends import jit_internals
from gradgauge.backends.base import Evidence
from gradgauge.backends.profiling import KernelRuns
from gradgauge.backends.recipe import Recipe
from gradgauge.backends.torchscript import Script, Scripted
from gradgauge.base import compat
from gradgauge.base.util.machine import missing_cpp_compiler

_FUSED_KERNELS = ("fused_", "FusionGroup", "prim::FusionGroup", "CudaFusionGroup", "LlgaPartition")
_NAMES = {"nvfuser": "fuser_nvfuser", "onednn": "fuser_onednn", "legacy_on_cpu": "fuser_legacy"}


class _Fused(Scripted):
    @cached_property
    def _kernels(self) -> KernelRuns:
        return KernelRuns(_FUSED_KERNELS, "DifferentiableGraphBackward")

    def watching(self) -> AbstractContextManager[object]:
        return self._kernels.counting()

    def evidence(self) -> Evidence:
        backward = self._kernels.backward if self._kernels.nodes else None
        return Evidence(self._kernels.forward, backward, super().evidence().facts)


class Fuser(Script):
    compiled = _Fused

    def __init__(self, switches: Mapping[str, bool]) -> None:
        self._switches = dict(switches)
        self.name = next((name for switch, name in _NAMES.items() if switches.get(switch)), "fuser_nnc")

    def unavailable(self, device: torch.device) -> str | None:
        if self._switches.get("nvfuser") and not jit_internals.has_nvfuser():
            return f"torch {torch.__version__} has no nvFuser in TorchScript. Use fuser_nnc or inductor."
        if reason := super().unavailable(device) or compat.turned_off("fusers"):
            return reason
        if self._switches.get("nvfuser"):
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
