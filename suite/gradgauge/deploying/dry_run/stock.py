"""The split that an engine makes as it is shipped: export the forward, lower it, and know no autograd."""

import contextlib
import io
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode

from gradgauge.backends.flat import flattened
from gradgauge.deploying.dry_run import flow
from gradgauge.deploying.dry_run.example import Example, ExampleRun
from gradgauge.deploying.dry_run.recording import Recording
from gradgauge.deploying.dry_run.sources import telling_line
from gradgauge.engines.segmented import SegmentedEngine
from gradgauge.engines.segmented.blocks import Split
from gradgauge.engines.segmented.nodes import constant, placeholders, results
from gradgauge.errors import Unfit, UsageError, summarise

_WEIGHTS = "weights_behind"


class Untraceable(UsageError):
    """`torch.export` cannot trace the model, or the engine cannot lower it."""

    def __init__(self, error: Exception, example: Example) -> None:
        self.cause = summarise(error).rstrip(".")
        if line := telling_line(traceback.extract_tb(error.__traceback__)):
            self.cause += f" at {line}"
        elif line := _inner_gradient(example):
            self.cause = f"torch.export fails on the gradient that it takes at {line}"
        super().__init__(
            f"The stock route cannot trace this model: {self.cause}. "
            "Rewrite that step, or use the joint route."
        )


class _GradientSpotter(TorchFunctionMode):
    line: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward) and self.line is None:
            self.line = telling_line(
                reversed(list(takewhile(_is_inside, reversed(traceback.extract_stack()))))
            )
        return func(*args, **(kwargs or {}))


def _is_inside(frame: traceback.FrameSummary) -> bool:
    return frame.name != _inner_gradient.__name__


def _inner_gradient(example: Example) -> str | None:
    """Where the model itself calls autograd. Export meets that only after tracing, and names no line."""
    spotter = _GradientSpotter()
    with spotter:
        example.in_eager()
    return spotter.line


@dataclass(frozen=True)
class LostGradient:
    """A parameter or input whose gradient an engine cuts: all of it, or only some of its paths."""

    name: str
    kind: str
    whole: bool

    @classmethod
    def of(cls, name: str, example: Example, *, whole: bool = True) -> "LostGradient":
        return cls(name, "parameter" if name in example.state else "input", whole)


class Stock:
    """Traces and splits on creation."""

    def __init__(self, example: Example, eager: ExampleRun, engine: SegmentedEngine) -> None:
        self._example, self._eager = example, eager
        inputs = example.inputs()
        module, self._tensors, self._layout = flattened(example.case.fn, inputs.args, inputs.kwargs)
        self._names = {
            id(tensor): name for name, tensor in {**example.named(inputs), **example.state}.items()
        }
        try:
            with example.undone(), _quietly():
                program = torch.export.export(module, self._tensors, strict=False)
            with example.undone(), _quietly(), engine.library():
                exported = engine.stock_graph(program)
                _mark_weights(exported, self._leaves(exported))
                self.split: Split = engine.split(engine.stock_lowered(exported))
        except UsageError:
            raise
        except Exception as error:
            raise Untraceable(error, example) from error

    def module(self, recording: Recording) -> Callable[..., Any]:
        graph = self.split.graph
        carriers = flow.downstream(self._leaves(graph)) & flow.upstream(self._ends(graph))
        chain = recording.chained(self.split, carriers)
        sizes = [(tensor.shape, tensor.dtype) for tensor in self._tensors]

        def run(*tensors: Tensor) -> Any:
            if [(tensor.shape, tensor.dtype) for tensor in tensors] != sizes:
                raise Unfit("a trace holds only for the sizes and dtypes that it was made with")
            return chain(list(tensors))

        restored = self._layout.restored(run)

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return restored(*args, **kwargs)
            except Unfit as error:
                raise UsageError(f"These arguments differ: {error}. Partition again with them.") from None

        return call

    def lost_gradients(self) -> tuple[LostGradient, ...]:
        graph = self.split.graph
        in_engine = {node for block in self.split.blocks if block.in_engine for node in block.nodes}
        ends = self._ends(graph)
        live, leaves = flow.upstream(ends), self._leaves(graph)
        kept = {
            leaves[node] for node in flow.upstream(ends, lambda node: node not in in_engine) if node in leaves
        }
        cut = {leaves[node] for node in flow.upstream(live & in_engine) if node in leaves}
        folded = (node for node in live if node.op == "get_attr" and node not in leaves)
        cut.update(name for node in folded for name in node.meta.get(_WEIGHTS, ()))
        lost = (name for name in self._eager.leaves if name in cut or name not in kept)
        return tuple(LostGradient.of(name, self._example, whole=name not in kept) for name in lost)

    def _leaves(self, graph: GraphModule) -> dict[Node, str]:
        """The nodes that eager gives a gradient, with their names. Export keeps the weights themselves."""
        tensors = dict(zip(placeholders(graph), self._tensors, strict=True))
        tensors.update({node: constant(graph, node) for node in graph.graph.nodes if node.op == "get_attr"})
        named = ((node, self._names.get(id(tensor), "")) for node, tensor in tensors.items())
        return {node: name for node, name in named if name in self._eager.leaves}

    def _ends(self, graph: GraphModule) -> list[Node]:
        pairs = zip(results(graph), self._eager.outputs, strict=False)
        return [node for node, output in pairs if isinstance(node, Node) and output.requires_grad]


def _mark_weights(graph: GraphModule, leaves: Mapping[Node, str]) -> None:
    """Note on each node that reads no input which weights it comes from. A folded constant inherits that."""
    for node in graph.graph.nodes:
        if node.op == "get_attr":
            node.meta[_WEIGHTS] = {leaves[node]} if node in leaves else set()
        elif node.op == "call_function" and all(_WEIGHTS in read.meta for read in node.all_input_nodes):
            node.meta[_WEIGHTS] = set().union(*(read.meta[_WEIGHTS] for read in node.all_input_nodes))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Export prints the part of the graph that it has when it fails."""
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        yield
