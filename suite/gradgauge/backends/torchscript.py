"""TorchScript with the default executor."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gradgauge.backends import jit_internals
from gradgauge.backends.base import Backend, Compiled, Evidence, copy_modes, lacking
from gradgauge.backends.flat import Layout, flattened
from gradgauge.backends.recipe import Recipe
from gradgauge.base import compat
from gradgauge.case.model_copy import script_copy
from gradgauge.errors import Unfit

_MODULE_FILE = "module.pt"


class Scripted(Compiled):
    """A scripted or traced callable.

    Attributes:
        original: The module whose mode this one follows.
        layout: Set for a trace, which takes and returns only tensors.
    """

    def __init__(self, scripted: Any, original: Any = None, layout: Layout | None = None) -> None:
        self.scripted, self.original, self.layout = scripted, original, layout
        self._runs = 0

        def run(*args: Any, **kwargs: Any) -> Any:
            results = scripted(*args, **kwargs)
            self._runs += 1
            return results

        module = scripted if isinstance(scripted, torch.nn.Module) else None
        super().__init__(layout.restored(run) if layout else run, module)

    def evidence(self) -> Evidence:
        runs = self._runs if jit_internals.has_ops(self.scripted) else 0
        return Evidence(runs, facts=jit_internals.derivative_sources(self.scripted))

    def follow_mode(self) -> None:
        if self.module is not None and self.original is not None:
            copy_modes(self.original, self.module)

    def save(self, folder: Path) -> None:
        torch.jit.save(self.scripted, str(folder / _MODULE_FILE))
        if self.layout:
            self.layout.save(folder)


class Script(Backend):
    compiled = Scripted
    name = "jit_script"

    def unavailable(self, device: torch.device) -> str | None:
        if not all(hasattr(torch.jit, function) for function in ("script", "trace", "save", "load")):
            return lacking("TorchScript", self.name, "2.13")
        return compat.turned_off("torchscript")

    def compile(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Compiled:
        if isinstance(fn, torch.jit.ScriptModule):
            return self.compiled(script_copy(fn, lambda tensor: tensor, fresh=True), fn)
        return self.compiled(jit_internals.script_afresh(fn), fn)

    def compile_transform(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Compiled:
        raise Unfit("TorchScript cannot compile torch.func transforms")

    def load(self, folder: Path) -> Compiled:
        return self.compiled(torch.jit.load(folder / _MODULE_FILE))

    def recipe(self) -> Recipe:
        return _recipe("torch.jit.script(model)", "trace (torch.jit.script itself)", traces=False)


def _recipe(compile: str, first_stage: str, *, traces: bool) -> Recipe:
    stage = "TorchScript's optimiser and autodiff, which prepare the graph for the fuser"
    whole = Recipe(stage, compile, traces=traces, save="program.save(path)", load="torch.jit.load(path)")
    return replace(whole, earlier=(replace(whole, stage=first_stage, setup=(jit_internals.UNOPTIMISED,)),))


class Trace(Script):
    name = "jit_trace"

    def compile(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Compiled:
        module, tensors, layout = flattened(fn, args, kwargs)
        return Scripted(torch.jit.trace(module, tensors, check_trace=False), layout=layout)

    def load(self, folder: Path) -> Compiled:
        return Scripted(torch.jit.load(folder / _MODULE_FILE), layout=Layout.load(folder))

    def recipe(self) -> Recipe:
        return _recipe("torch.jit.trace(model, args, check_trace=False)", "trace", traces=True)
