"""A segment that stays in PyTorch, in a form that can be pickled.

A `GraphModule` is traced again when it is unpickled, which would freeze a random op into a constant.
"""

from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from gradgauge.base.compat import OpOverload
from gradgauge.engines.alignment import aligning_bias
from gradgauge.engines.segmented.chain import Run
from gradgauge.engines.segmented.nodes import constant, find_ops
from gradgauge.engines.symbols import Size


@dataclass(frozen=True)
class _Name:
    name: str

    @classmethod
    def of(cls, node: Node) -> Any:
        return cls(node.name)


@dataclass(frozen=True)
class Leftover:
    """Each node as its kind, name, target and arguments."""

    nodes: tuple[tuple[str, str, Any, Any], ...]
    constants: dict[str, Any]

    @classmethod
    def of(cls, segment: GraphModule) -> "Leftover":
        def plain(node: Node) -> tuple[str, str, Any, Any]:
            target = str(node.target) if isinstance(node.target, OpOverload) else node.target
            return (
                node.op,
                node.name,
                target,
                map_arg((node.args, node.kwargs), _Name.of),
            )

        held = (node for node in segment.graph.nodes if node.op == "get_attr")
        return cls(
            tuple(map(plain, segment.graph.nodes)),
            {str(node.target): constant(segment, node) for node in held},
        )

    def open(self) -> Run:
        graph = Graph()
        formulas = {name: value for name, value in self.constants.items() if isinstance(value, Size)}
        given = {name: graph.placeholder(name) for name in formulas}
        made: dict[str, Node] = {}
        for kind, name, target, arguments in self.nodes:
            if kind == "get_attr" and target in given:
                made[name] = given[target]
                continue
            if kind == "call_function" and isinstance(target, str):
                [target] = map(aligning_bias, find_ops(target))
            args, kwargs = map_aggregate(
                arguments, lambda leaf: made[leaf.name] if isinstance(leaf, _Name) else leaf
            )
            made[name] = graph.create_node(kind, target, args, kwargs, name)
        forward = GraphModule(self.constants, graph).forward
        return lambda inputs, sizes=None: forward(*[size.at(sizes) for size in formulas.values()], *inputs)
