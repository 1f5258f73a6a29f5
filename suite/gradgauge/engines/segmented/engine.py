"""An engine that runs the ops it has, and leaves the others to PyTorch."""

import pickle
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from gradgauge.base.compat import OpOverload, enable_python_dispatcher, schema
from gradgauge.base.util.names import resolve
from gradgauge.engines.base import Built, Engine
from gradgauge.engines.segmented import blocks
from gradgauge.engines.segmented.blocks import Block, Piece, Split, cut_out
from gradgauge.engines.segmented.chain import Run, Wiring
from gradgauge.engines.segmented.layout import DRAWS
from gradgauge.engines.segmented.leftover import Leftover
from gradgauge.engines.segmented.lowering import Lowering, Rule
from gradgauge.engines.segmented.nodes import (
    HELD,
    find_ops,
    is_item,
    is_op,
    is_random,
    is_size,
    is_sized,
    is_static,
    op_name,
    placeholders,
    values_around,
)
from gradgauge.engines.segmented.plan import BuildError, NeedsFixedSizes, Plan
from gradgauge.errors import UsageError, summarise

FORCED = "forced to stay in PyTorch"
NO_CONVERTER = "no converter"
PARTITIONERS = ("fast", "global")

# Each failed build sends one kind of op to PyTorch. A graph that needs more is not worth the wait.
_MOST_RETRIES = 8
_MAX_POOLS = ("aten.max_pool2d.default", "aten.max_pool3d.default")


@dataclass(frozen=True)
class Chained(Built):
    """`in_engine` counts the ops that the engine does run."""

    in_engine: int = 0


class SegmentedEngine(Engine):
    """A subclass says which nodes it lacks, converts a segment, and opens what it converted.

    Args:
        min_block_size: The fewest ops that are worth an engine of their own.
        partitioner: `fast`, or `global`, which searches for larger segments.
        torch_executed_ops: Ops that stay in PyTorch, as `aten.relu` or `aten.add.Tensor`.
        settings: The library's own build settings.
    """

    keeps_draws_in_order: ClassVar[bool] = True

    def __init__(
        self,
        *,
        min_block_size: int = 1,
        partitioner: str = "fast",
        torch_executed_ops: Iterable[Any] = (),
        **settings: Any,
    ) -> None:
        if isinstance(min_block_size, bool) or not isinstance(min_block_size, int) or min_block_size < 1:
            raise UsageError(
                f"min_block_size counts ops, so it cannot be {min_block_size!r}. Give 1 or more."
            )
        self.min_block_size = min_block_size
        self.partitioner = resolve("partitioner", partitioner, PARTITIONERS)
        forced = set(map(str, find_ops(torch_executed_ops)))
        # Under autograd, max pooling goes by another name.
        forced |= {op.replace("d.default", "d_with_indices.default") for op in forced if op in _MAX_POOLS}
        self.torch_executed_ops = tuple(sorted(forced))
        self.settings = settings

    def missing_library(self) -> str | None:
        """The install command, with its reason, if the library is not there."""
        raise NotImplementedError

    def library(self) -> AbstractContextManager[object]:
        """Surrounds every use of the library, except running what it built."""
        return nullcontext()

    def lacks(self, node: Node) -> str | None:
        """Why the library cannot take this op on dense tensors of known sizes."""
        raise NotImplementedError

    def convert(self, segment: GraphModule, settings: Mapping[str, Any]) -> Plan:
        """Build a segment whose every op the library takes."""
        raise NotImplementedError

    def open(self, plan: Plan) -> Run:
        """Load a plan. The run gives contiguous tensors that share memory with nothing.

        For a plan with symbolic sizes, it takes their values as a second argument.
        """
        raise NotImplementedError

    def uses_tf32(self) -> bool | None:
        return False

    def own_decompositions(self) -> dict[Any, Rule]:
        return {}

    def as_shipped(self, options: Mapping[str, Any]) -> "SegmentedEngine":
        """The engine that users get from the library alone, with these options."""
        return self

    def stock_graph(self, program: ExportedProgram) -> GraphModule:
        """The library's own start from an exported model. It still reads each weight by `get_attr`."""
        graph = program.run_decompositions({}).module()
        # An exported file has neither the check of the input sizes nor the writes to buffers.
        for node in reversed(graph.graph.nodes):
            if is_op(node) and not node.users:
                graph.graph.erase_node(node)
        return graph

    def stock_lowered(self, graph: GraphModule) -> GraphModule:
        return self.lower(graph)

    def lower(self, graph: GraphModule) -> GraphModule:
        """A new graph with the same inputs and outputs, in the library's ops as far as can be."""
        kept = find_ops(self.torch_executed_ops)
        mode = _symbolic_mode(graph) if self.symbolic else None
        lowering = Lowering(lambda node: self.refusal(node) is None, self.own_decompositions(), kept, mode)
        # Ops that are composed in C++ would read their sizes as plain numbers.
        with enable_python_dispatcher() if mode else nullcontext():
            return lowering(graph)

    def refusal(self, node: Node) -> str | None:
        """Why this node stays in PyTorch, whatever its neighbours do."""
        if is_item(node):
            return self.refusal(node.all_input_nodes[0])
        if op_name(node) in self.torch_executed_ops:
            return FORCED
        if HELD in node.meta:
            return str(node.meta[HELD])
        if isinstance(node.target, OpOverload) and schema(node.target).is_mutable:
            return "changes its input"
        if is_random(node):
            return DRAWS
        values = [value for value in values_around(node) if value is not None]
        if node.meta.get("val") is None or not all(map(is_sized if self.symbolic else is_static, values)):
            return "not a dense tensor of fixed size"
        if any(value.is_complex() for value in values):
            return "complex"
        if len({value.device for value in values if value.dim()}) > 1:
            return "moves data between devices"
        if not all(read.meta["val"].numel() for read in node.all_input_nodes if is_sized(read.meta["val"])):
            return "reads an empty tensor"
        return self.lacks(node)

    def blocks(self, graph: GraphModule, takes: Callable[[Node], bool]) -> tuple[Block, ...]:
        if self.partitioner == "fast":
            return blocks.alternating(graph, takes, self.min_block_size)
        return blocks.around(graph, blocks.largest_groups(graph, takes, self.min_block_size))

    def split(self, lowered: GraphModule, refusals: Mapping[Node, str] | None = None) -> Split:
        if refusals is None:
            refusals = {
                node: why for node in filter(is_op, lowered.graph.nodes) if (why := self.refusal(node))
            }
        with blocks.draws_in_order(lowered) if self.keeps_draws_in_order else nullcontext():
            return Split(lowered, self.blocks(lowered, lambda node: node not in refusals), refusals)

    def settings_for(self, lowered: GraphModule) -> dict[str, Any]:
        """The settings that follow from the whole graph, for each of its segments."""
        return {}

    def plan(self, segment: GraphModule, **settings: Any) -> Plan:
        """Build one segment and check its inputs and outputs. A `BuildError` names the op to blame."""
        attempt = partial(self._checked, {**self.settings, **settings})
        try:
            return attempt(segment)
        except BuildError as error:
            ops = {node.name: node for node in segment.graph.nodes if is_op(node)}
            culprit = ops.get(error.node or "") or _first_to_fail(segment, attempt)
            culprit = culprit.all_input_nodes[0] if is_item(culprit) else culprit
            raise BuildError(f"{op_name(culprit)} does not build: {error}", culprit.name) from error

    def plan_all(self, graph: GraphModule) -> tuple[Split, list[Piece], list[Plan | None]]:
        """Lower, split and build. An op that fails to build goes to PyTorch, with all that are like it."""
        with self.library():
            lowered = self.lower(graph)
            done: dict[tuple[Node, ...], Plan] = {}
            settings = self.settings_for(lowered)
            for retries_left in reversed(range(_MOST_RETRIES + 1)):
                split = self.split(lowered)
                pieces = [cut_out(lowered, block.nodes) for block in split.blocks]
                try:
                    for block, piece in zip(split.blocks, pieces, strict=True):
                        if block.in_engine and block.nodes not in done:
                            done[block.nodes] = self.plan(piece.graph, **settings)
                    break
                except BuildError as error:
                    if not retries_left:
                        raise
                    _hold_like(lowered, error)
        return split, pieces, [done[block.nodes] if block.in_engine else None for block in split.blocks]

    def build(self, graph: GraphModule, inputs: Sequence[Any]) -> Built:
        devices = {value.device for value in inputs if isinstance(value, Tensor) and value.dim()}
        for device in devices:
            if reason := self.unavailable(device):
                raise UsageError(reason)
        split, pieces, plans = self.plan_all(graph)
        stages = [plan or Leftover.of(piece.graph) for piece, plan in zip(pieces, plans, strict=True)]
        ops = [(node, block.in_engine) for block in split.blocks for node in block.nodes if not is_item(node)]
        in_torch = tuple(op_name(node) for node, in_engine in ops if not in_engine)
        return self._assembled(Wiring.of(split.graph, pieces), stages, in_torch, len(ops) - len(in_torch))

    def load(self, dumped: bytes) -> Built:
        if reason := self.missing_library():
            raise UsageError(reason)
        return self._assembled(*pickle.loads(dumped))

    def _assembled(
        self, wiring: Wiring, stages: Sequence[Plan | Leftover], in_torch: tuple[str, ...], in_engine: int
    ) -> Chained:
        runs = [self.open(stage) if isinstance(stage, Plan) else stage.open() for stage in stages]
        run = wiring.chain(runs, has_formulas=bool(wiring.symbols))
        return Chained(run, in_torch, partial(pickle.dumps, (wiring, stages, in_torch, in_engine)), in_engine)

    def _checked(self, settings: Mapping[str, Any], segment: GraphModule) -> Plan:
        try:
            with self.library(), torch.no_grad():
                plan = self.convert(segment, settings)
        except (BuildError, NeedsFixedSizes, UsageError):
            raise
        except Exception as error:
            raise BuildError(summarise(error)) from error
        plan.check_against(segment)
        return plan


def _symbolic_mode(graph: GraphModule) -> Any:
    if not any(map(is_size, placeholders(graph))):
        return None
    values = (node.meta.get("val") for node in graph.graph.nodes)
    return next(value.fake_mode for value in values if hasattr(value, "fake_mode"))


def _first_to_fail(segment: GraphModule, attempt: Callable[[GraphModule], Plan]) -> Node:
    """By bisection, the op that ends the shortest start of the segment that does not build."""
    nodes = [node for node in segment.graph.nodes if is_op(node)]
    ops = [node for node in nodes if not is_item(node)]
    builds, fails = 0, len(ops)
    while fails - builds > 1:
        middle = (builds + fails) // 2
        try:
            attempt(cut_out(segment, _with_their_items(nodes, set(ops[:middle]))).graph)
            builds = middle
        except BuildError:
            fails = middle
    return ops[fails - 1]


def _with_their_items(nodes: Sequence[Node], ops: Collection[Node]) -> list[Node]:
    return [node for node in nodes if (node.all_input_nodes[0] if is_item(node) else node) in ops]


def _hold_like(lowered: GraphModule, error: BuildError) -> None:
    def kind(node: Node) -> Any:
        return node.target, [(value.dtype, value.dim()) for value in values_around(node) if is_sized(value)]

    culprit = kind(next(node for node in lowered.graph.nodes if node.name == error.node))
    for node in lowered.graph.nodes:
        if is_op(node) and kind(node) == culprit:
            node.meta[HELD] = str(error)
