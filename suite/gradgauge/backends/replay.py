"""`make_fx` and `export`: the forward trace, replayed under ordinary autograd."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from gradgauge.backends.base import Backend, Compiled, Evidence
from gradgauge.backends.flat import Layout, flattened
from gradgauge.backends.recipe import Recipe

_PROGRAM_FILE = "program.pt2"


class _Replay(Compiled):
    def __init__(self, graph: Any, layout: Layout) -> None:
        self._runs = 0
        self._ops = sum(node.op == "call_function" for node in graph.graph.nodes)

        def run(*tensors: torch.Tensor) -> Any:
            results = graph(*tensors)
            self._runs += bool(self._ops)
            return results

        super().__init__(layout.restored(run), graph)

    def evidence(self) -> Evidence:
        return Evidence(self._runs, facts={"ops": self._ops})


class MakeFx(Backend):
    def compile(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Compiled:
        module, tensors, layout = flattened(fn, args, kwargs)
        return _Replay(make_fx(lambda *inputs: module(*inputs))(*tensors), layout)

    def recipe(self) -> Recipe:
        imports = ("from torch.fx.experimental.proxy_tensor import make_fx",)
        return Recipe("trace", "make_fx(lambda *tensors: model(*tensors))(*args)", imports, traces=True)


class _Exported(_Replay):
    def __init__(self, program: torch.export.ExportedProgram, layout: Layout) -> None:
        super().__init__(program.module(), layout)
        self._program, self._layout = program, layout

    def follow_mode(self) -> None:
        assert self.module is not None
        self.module.train()  # an exported module refuses aloud, and its user would meet that refusal

    def save(self, folder: Path) -> None:
        torch.export.save(self._program, folder / _PROGRAM_FILE)
        self._layout.save(folder)


class Export(Backend):
    def compile(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Compiled:
        module, tensors, layout = flattened(fn, args, kwargs)
        return _Exported(torch.export.export(module, tensors, strict=False), layout)

    def load(self, folder: Path) -> Compiled:
        return _Exported(torch.export.load(folder / _PROGRAM_FILE), Layout.load(folder))

    def recipe(self) -> Recipe:
        return Recipe(
            "trace",
            "torch.export.export(model, args, strict=False)",
            traces=True,
            save="torch.export.save(program, path)",
            load="torch.export.load(path)",
            runnable="program.module()",
        )
