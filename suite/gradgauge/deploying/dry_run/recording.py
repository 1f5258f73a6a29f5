"""Notes each segment, and its inputs, when it first runs."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from gradgauge.base.compat import tree_map
from gradgauge.deploying.dry_run.outside import OutsideOps
from gradgauge.deploying.dry_run.segment import Segment
from gradgauge.deploying.dry_run.sources import lines_of
from gradgauge.engines.segmented import SegmentedEngine
from gradgauge.engines.segmented.blocks import Block, Split, cut_out
from gradgauge.engines.segmented.chain import Run, Wiring
from gradgauge.engines.segmented.nodes import is_item, op_name

GRAPHS = ("forward", "backward")
# Other reasons, such as a dtype or the user's wish, would hold with any converter.
_CONVERTER_WOULD_MEND = re.compile(r"\b(converter|kernel)\b")


@dataclass(frozen=True)
class MissingConverter:
    """An op that the engine lacks, and how many fewer segments there would be if it did not."""

    op: str
    nodes: int
    segments_saved: int


class Recording:
    """`graph` says which of `GRAPHS` is running, and is None once the dry run is over.

    `outside` watches for the ops between segments, during the one call that it is set for.
    """

    def __init__(self, engine: SegmentedEngine) -> None:
        self.engine = engine
        self.graph: str | None = GRAPHS[0]
        self.segments: dict[str, list[Segment]] = {name: [] for name in GRAPHS}
        self.splits: list[Split] = []
        self.outside: OutsideOps | None = None

    @property
    def all_segments(self) -> list[Segment]:
        return [segment for segments in self.segments.values() for segment in segments]

    def restart(self) -> None:
        """Forget the last call, so that the next is noted in its place."""
        for segment in self.all_segments:
            segment.name = ""
        self.graph, self.segments, self.splits = GRAPHS[0], {name: [] for name in GRAPHS}, []

    def add(self, segment: Segment) -> None:
        assert self.graph
        earlier = self.segments[self.graph]
        segment.name = f"{self.graph}_{len(earlier)}_{segment.target}"
        earlier.append(segment)

    def chained(self, split: Split, carriers: Collection[Node]) -> Run:
        """Runs every block in PyTorch. A gradient passes through the nodes in `carriers`."""
        pieces = [cut_out(split.graph, block.nodes) for block in split.blocks]
        runs = []
        for block, piece in zip(split.blocks, pieces, strict=True):
            segment = Segment(
                block=block.name,
                module=piece.graph,
                in_pytorch=lambda inputs, graph=piece.graph: graph(*inputs),
                engine=self.engine if block.in_engine else None,
                ops=tuple(map(op_name, block.nodes)),
                reason=None if block.in_engine else self._reason(split, block),
                needs_grad=any(node in carriers for node in block.nodes),
                lines=lines_of(block.nodes),
            )
            runs.append(self.watched(segment))
        chain = Wiring.of(split.graph, pieces).chain(runs)

        def run(inputs: list[Any]) -> Sequence[Any]:
            if self.graph and not any(split is known for known in self.splits):
                self.splits.append(split)
            return chain(inputs)

        return run

    def watched(self, segment: Segment) -> Run:
        def run(inputs: list[Any]) -> Sequence[Any]:
            with self.outside.paused() if self.outside else nullcontext():
                if self.graph and not segment.name:
                    self.add(segment)
                    segment.example_inputs = tree_map(_kept, tuple(inputs))
                return segment.run(inputs)

        return run

    def missing_converters(self) -> tuple[MissingConverter, ...]:
        """Each graph is split again as if the engine had the op. The most useful comes first."""
        nodes: Counter[str] = Counter()
        saved: Counter[str] = Counter()
        for split in self.splits:
            lacking: dict[str, set[Node]] = defaultdict(set)
            for node, why in split.refusals.items():
                op = node.all_input_nodes[0] if is_item(node) else node
                if _CONVERTER_WOULD_MEND.search(why):
                    lacking[op_name(op)].add(node)
            for name, forgiven in lacking.items():
                nodes[name] += sum(not is_item(node) for node in forgiven)
                rest = {node: why for node, why in split.refusals.items() if node not in forgiven}
                saved[name] += len(split.blocks) - len(self.engine.split(split.graph, rest).blocks)
        found = (MissingConverter(name, count, saved[name]) for name, count in nodes.items())
        return tuple(sorted(found, key=lambda missing: (-missing.segments_saved, -missing.nodes, missing.op)))

    def _reason(self, split: Split, block: Block) -> str:
        by_reason: dict[str, dict[str, None]] = defaultdict(dict)
        for node in block.nodes:
            if node in split.refusals and not is_item(node):
                by_reason[split.refusals[node]][op_name(node)] = None
        reasons = [f"{', '.join(ops)}: {why}" for why, ops in by_reason.items()]
        if spare := sum(node not in split.refusals and not is_item(node) for node in block.nodes):
            reasons.append(
                f"{spare} supported op{'s' * (spare > 1)} in runs shorter than "
                f"min_block_size={self.engine.min_block_size}"
            )
        return "; ".join(reasons)


def _kept(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value
