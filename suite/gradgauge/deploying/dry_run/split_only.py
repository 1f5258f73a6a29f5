"""The joint and hybrid routes themselves, run on an engine that splits each graph and builds nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from gradgauge.base.compat import TorchDispatchMode, example_value, leaves, memory_of
from gradgauge.deploying.dry_run import flow
from gradgauge.deploying.dry_run.example import ExampleRun
from gradgauge.deploying.dry_run.recording import Recording
from gradgauge.deploying.dry_run.segment import Segment
from gradgauge.deploying.dry_run.sources import lines_of
from gradgauge.engines import Built, Engine
from gradgauge.engines.segmented.blocks import Block, Piece
from gradgauge.engines.segmented.chain import Run
from gradgauge.engines.segmented.nodes import placeholders
from gradgauge.hybrid import Hybrid


class SplitOnlyEngine(Engine):
    """Stands in for the recording's engine.

    Attributes:
        trained: The tensors that want a gradient. None on a route whose engine sees no gradient.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.trained: Sequence[Tensor] | None = None
        self.name = recording.engine.name  # type: ignore[misc]
        self.fuses = recording.engine.fuses  # type: ignore[misc]

    def identity(self) -> str:
        return f"dry run of {self.recording.engine.identity()}"

    def build(self, graph: GraphModule, inputs: Sequence[Any]) -> Built:
        engine = self.recording.engine
        with engine.library():
            split = engine.split(engine.lower(graph))
        if self.recording.graph == "backward":
            carriers = set(split.graph.graph.nodes)
        else:
            memories = {memory_of(tensor) for tensor in self.trained or ()}
            given = zip(placeholders(split.graph), inputs, strict=True)
            carriers = flow.downstream(node for node, value in given if memory_of(value) in memories)
        return Built(self.recording.chained(split, carriers))


class _OpLog(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not torch.ops.aten.detach.default:
            self.ops.append(str(op))
        return op(*args, **(kwargs or {}))


@contextmanager
def _ops_into(segment: Segment) -> Iterator[None]:
    with _OpLog() as log:
        yield
    segment.ops = tuple(log.ops)


class SplitOnlyHybrid(Hybrid):
    def __init__(self, fn: Callable[..., Any], recording: Recording) -> None:
        self._recording = recording
        super().__init__(fn, SplitOnlyEngine(recording))

    def in_pytorch(self, block: Block, piece: Piece, why: Callable[[], str | None]) -> Run:
        values = [value for node in block.nodes for value in leaves(example_value(node))]
        needs_grad = any(isinstance(value, Tensor) and value.requires_grad for value in values)
        usual = "a gradient passes through it" if needs_grad else "only views, constants or changes of mode"
        segment = Segment(
            block.name,
            piece.graph,
            super().in_pytorch(block, piece, why),
            needs_grad=needs_grad,
            lines=lines_of(block.nodes),
        )
        watched = self._recording.watched(segment)

        def run(inputs: list[Any]) -> Sequence[Any]:
            if segment.name or not self._recording.graph:
                return segment.run(inputs)
            segment.reason = why() or usual
            return watched(inputs)

        in_pytorch = segment.in_pytorch

        def logged(inputs: list[Any]) -> Sequence[Any]:
            # Dynamo's graph holds Python calls. Their ATen ops show only when they run.
            segment.in_pytorch = in_pytorch
            with _ops_into(segment):
                return in_pytorch(inputs)

        segment.in_pytorch = logged
        return run


def autograd_backward(call: ExampleRun, recording: Recording) -> None:
    """Record the hybrid route's backward, which is PyTorch's own, as one segment."""
    segment = Segment("autograd", None, call.gradients, reason="autograd runs the backward", needs_grad=True)
    cotangents = call.cotangents()
    recording.watched(segment)(list(cotangents))
    with _ops_into(segment):
        call.gradients(cotangents)
