"""`gradgauge.compile` as a backend: forward and backward graphs both run in an engine."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from gradgauge import joint
from gradgauge.backends.base import Backend, Compiled, Evidence
from gradgauge.backends.recipe import Recipe, keywords
from gradgauge.base import compat
from gradgauge.case import Inputs
from gradgauge.engines import find_engine

_FILE = "model.joint"


class _Joined(Compiled):
    fn: Any

    def __init__(self, fn: Any, module: torch.nn.Module | None = None, example: Inputs | None = None) -> None:
        super().__init__(fn, module)
        self._example = example

    def evidence(self) -> Evidence:
        stats = self.fn.stats
        facts = {
            "traces": stats.traces,
            "graphs": stats.builds + stats.cache_hits,
            "in_torch": dict(stats.in_torch),
            **({"rewrites": list(stats.rewrites)} if stats.rewrites else {}),
        }
        if stats.eager_runs:  # the other calls must not make a pass of it
            return Evidence(0, stats.backward_runs, facts, stats.last_refusal)
        return Evidence(stats.forward_runs, stats.backward_runs, facts)

    def save(self, folder: Path) -> None:
        if self._example:
            self.fn.prepare(*self._example.args, **self._example.kwargs)
        self.fn.save(folder / _FILE)


class Joint(Backend):
    """Takes the arguments of `gradgauge.compile`."""

    def __init__(
        self, engine: str = "inductor", dynamic: bool | None = None, rewrite: bool = True, **options: Any
    ) -> None:
        self.engine = find_engine(engine, **options)
        self.dynamic = dynamic
        self._rewrite: dict[str, Any] = {} if rewrite else {"rewrite": False}
        self._given = {"engine": engine, **options, **self._rewrite}

    def unavailable(self, device: torch.device) -> str | None:
        return compat.turned_off(
            "compile", *compat.features_of_engine(self.engine.name)
        ) or self.engine.unavailable(device)

    def uses_tf32(self) -> bool | None:
        return self.engine.uses_tf32()

    def compile(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Compiled:
        compiled = joint.compile(fn, self.engine, dynamic=self.dynamic, **self._rewrite)
        return _Joined(compiled, example=Inputs(args, kwargs))

    def load(self, folder: Path) -> Compiled:
        loaded = joint.load(folder / _FILE)
        return _Joined(loaded, loaded)

    def recipe(self) -> Recipe:
        def through(stage: str, *earlier: Recipe, **options: Any) -> Recipe:
            call = f"gradgauge.compile(model{keywords(**options, dynamic=self.dynamic)})"
            imports = ("import gradgauge",)
            save = "program.prepare(*args, **kwargs)\nprogram.save(path)"
            return Recipe(stage, call, imports, save=save, load="gradgauge.joint.load(path)", earlier=earlier)

        traced = through("trace", engine="eager")
        return through("code generation", traced, **self._given)
