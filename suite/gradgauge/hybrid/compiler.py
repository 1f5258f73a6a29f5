"""Captures a function with Dynamo, whose guards notice a thawed weight, a new size or another mode."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from gradgauge.base import compat
from gradgauge.base.compat import strict_dynamo_guards
from gradgauge.engines import Engine, find_engine
from gradgauge.engines.segmented.blocks import Block, Piece, cut_out
from gradgauge.engines.segmented.chain import Run, Wiring
from gradgauge.errors import UsageError
from gradgauge.hybrid.frozen import Frozen
from gradgauge.hybrid.stretches import stretches


class Hybrid:
    """`fn`, with every stretch that no gradient passes through run in an engine.

    It has `fn`'s signature and outputs, and uses `fn`'s own parameters, so train those as usual.

    Args:
        fn: A module or a function.
        engine: `onnxruntime`, `tensorrt` or an `Engine`.
        options: The engine's options.
    """

    def __init__(self, fn: Callable[..., Any], engine: str | Engine = "onnxruntime", **options: Any) -> None:
        if not callable(fn):
            raise UsageError(f"Hybrid takes a module or a function, not {type(fn).__name__}.")
        self.engine = find_engine(engine, **options)
        compat.require("hybrid", *compat.features_of_engine(self.engine.name))
        self.graphs = 0
        self._frozen: list[Frozen] = []

        def call(*args: Any, **kwargs: Any) -> Any:
            return fn(*args, **kwargs)

        # Dynamo counts variants by code object, and a copy keeps this function's apart from all others.
        call.__code__ = call.__code__.replace()
        self._compiled = torch.compile(call, backend=self._split, dynamic=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with strict_dynamo_guards():
            return self._compiled(*args, **kwargs)

    @property
    def engine_runs(self) -> int:
        """How often a stretch ran in the engine. It stays 0 where a gradient passes through everything."""
        return sum(frozen.engine_runs for frozen in self._frozen)

    def facts(self) -> dict[str, Any]:
        """What was built so far, and what of it stays in PyTorch all the same."""
        return {
            "stretches": len(self._frozen),
            "builds": sum(frozen.builds for frozen in self._frozen),
            "in_torch": dict(Counter(op for frozen in self._frozen for op in frozen.in_torch)),
            "left_to_torch": sorted({frozen.reason for frozen in self._frozen if frozen.reason}),
        }

    def in_pytorch(self, block: Block, piece: Piece, why: Callable[[], str | None]) -> Run:
        """Runs a block as it was captured. `why` tells what kept a free stretch from the engine."""
        return lambda inputs: piece.graph(*inputs)

    def _runner(self, block: Block, piece: Piece) -> Run:
        if not block.in_engine:
            return self.in_pytorch(block, piece, lambda: None)
        frozen: Frozen = Frozen(piece, self.engine, self.in_pytorch(block, piece, lambda: frozen.reason))
        self._frozen.append(frozen)
        return frozen

    def _split(self, graph: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        self.graphs += 1
        blocks = stretches(graph)
        pieces = [cut_out(graph, block.nodes) for block in blocks]
        run = Wiring.of(graph, pieces).chain(
            [self._runner(*pair) for pair in zip(blocks, pieces, strict=True)]
        )
        return lambda *inputs: tuple(run(list(inputs)))
