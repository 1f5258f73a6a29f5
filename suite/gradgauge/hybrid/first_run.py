"""Checks a new engine's first results against PyTorch, by the rule of the joint route."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node

from gradgauge.base.compat import tree_map
from gradgauge.base.objects.generators import same_draws
from gradgauge.engines import Engine
from gradgauge.errors import UsageError
from gradgauge.joint.ir.agreement import Replay, shaken


class _Shaking(Interpreter):
    shaker: torch.Generator | None

    def run_node(self, node: Node) -> Any:
        made = super().run_node(node)
        return (
            made if getattr(node.target, "is_view", False) else tree_map(partial(shaken, self.shaker), made)
        )


class _GraphReplay(Replay):
    """A replay whose program is an ATen graph."""

    program: Any

    def run(self, shaker: torch.Generator | None = None) -> list[Tensor]:
        interpreter = _Shaking(self.program)
        interpreter.shaker = shaker
        with same_draws(self.inputs):
            return list(interpreter.run(*self.inputs))


def check_first_run(engine: Engine, graph: Any, inputs: Sequence[Tensor], made: Sequence[Tensor]) -> None:
    """`made` is what the engine gave in place of `graph`, with the random generators as they are now."""
    if found := _GraphReplay(graph, inputs, {}).engine_mismatch(engine, made):
        raise UsageError(
            f"Cannot compile: a result of the {engine.name} engine differs from eager's ({found[1]}). "
            "Choose another engine, or keep the faulty op in PyTorch with torch_executed_ops."
        )
