"""Checks a new engine's first results against PyTorch, by the rule of the joint route."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from gradgauge.base.compat import tree_map
from gradgauge.base.objects.generators import same_draws
from gradgauge.base.objects.pytree import is_inexact
from gradgauge.engines import Engine
from gradgauge.errors import UsageError
from gradgauge.joint.ir.agreement import Replay


class _Shaking(Interpreter):
    """Moves each result by about its rounding error."""

    def __init__(self, graph: GraphModule, shaker: torch.Generator) -> None:
        super().__init__(graph)
        self._shaker = shaker

    def run_node(self, node: Node) -> Any:
        made = super().run_node(node)
        return made if getattr(node.target, "is_view", False) else tree_map(self._shaken, made)

    def _shaken(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or not is_inexact(value):
            return value
        signs = torch.randint(-1, 2, value.shape, generator=self._shaker, device="cpu").to(value)
        return value.clone().mul_(1 + signs * 2 * torch.finfo(value.dtype).eps)


class _GraphReplay(Replay):
    """A replay whose program is an ATen graph."""

    program: Any

    def run(self, shaker: torch.Generator | None = None) -> list[Tensor]:
        with same_draws(self.inputs):
            interpreter = _Shaking(self.program, shaker) if shaker else Interpreter(self.program)
            return list(interpreter.run(*self.inputs))


def check_first_run(engine: Engine, graph: Any, inputs: Sequence[Tensor], made: Sequence[Tensor]) -> None:
    """`made` is what the engine gave in place of `graph`, with the random generators as they are now."""
    if found := _GraphReplay(graph, inputs, {}).engine_mismatch(engine, made):
        raise UsageError(
            f"Cannot compile: a result of the {engine.name} engine differs from eager's ({found[1]}). "
            "Choose another engine, or keep the faulty op in PyTorch with torch_executed_ops."
        )
