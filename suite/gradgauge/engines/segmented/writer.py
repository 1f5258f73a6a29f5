"""Writes a lowered graph."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from gradgauge.base.compat import FakeTensorMode, OpOverload, fake_tensor, tensor_metadata, tree_map
from gradgauge.engines.segmented.nodes import HELD, constant, is_random, is_size, is_sized, is_static, results
from gradgauge.engines.symbols import Size, frozen

aten = torch.ops.aten

_INHERITED = ("stack_trace", "nn_module_stack")


class GraphWriter:
    """A graph under construction, in which equal ops are written once."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self._graph = Graph()
        self._mode = mode
        self._constants: dict[str, Any] = {}
        self._written: dict[Any, Node] = {}

    def input(self, like: Node) -> Node:
        return self._described(self._graph.placeholder(like.name), like.meta.get("val"), like)

    def constant(self, value: Any, source: Node) -> Node:
        if id(value) not in self._written:
            name = f"constant_{len(self._constants)}"
            self._constants[name] = value
            example = value if isinstance(value, Tensor) else None
            self._written[id(value)] = self._described(self._graph.get_attr(name), example, source)
        return self._written[id(value)]

    def size(self, number: Any) -> Any:
        """A symbolic number is a constant that holds its formula, so that it cuts no segment in two."""
        size = frozen(number)
        if not isinstance(size, Size):
            return size
        if size not in self._written:
            name = f"size_{len(self._constants)}"
            self._constants[name] = size
            self._written[size] = self._graph.get_attr(name)
            self._written[size].meta["val"] = number
        return self._written[size]

    def call(self, op: Any, args: Any, kwargs: Any, like: Node, *, held: str | None = None) -> Node:
        """Write an op whose result looks like that of `like`."""
        args = map_aggregate(tuple(args), self.size)
        pure = op is operator.getitem or (isinstance(op, OpOverload) and op.namespace == "aten")
        key = (op, held, repr((args, kwargs))) if pure and not is_random(like) else object()
        if key not in self._written:
            node = self._graph.call_function(op, tuple(args), dict(kwargs))
            self._written[key] = self._described(node, like.meta.get("val"), like)
            if held:
                node.meta[HELD] = held
        return self._written[key]

    def item(self, node: Node, index: int) -> Node:
        return self._described(
            self._graph.call_function(operator.getitem, (node, index)), node.meta["val"][index], node
        )

    def copy(self, node: Node) -> Node:
        return self._described(self._graph.call_function(aten.clone.default, (node,)), node.meta["val"], node)

    def splice(self, replacement: GraphModule, inputs: Iterable[Node], source: Node) -> list[Any]:
        remaining = iter(inputs)
        made: dict[Node, Node] = {}
        for node in replacement.graph.nodes:
            if node.op == "placeholder":
                made[node] = next(remaining)
            elif is_size(node):
                made[node] = self.size(node.meta["val"])
            elif node.op == "get_attr":
                made[node] = self.constant(constant(replacement, node), source)
            elif node.op == "call_function":
                known = len(self._written)
                args, kwargs = map_arg((node.args, node.kwargs), made.__getitem__)
                made[node] = self.call(node.target, args, kwargs, node, held=node.meta.get(HELD))
                if len(self._written) > known:
                    _inherit(made[node], source)
        return list(map_arg(results(replacement), made.__getitem__))

    def finish(self, outputs: Sequence[Any]) -> GraphModule:
        self._graph.output(tuple(outputs))
        self._graph.eliminate_dead_code()
        return GraphModule(self._constants, self._graph)

    def _described(self, node: Node, value: Any, source: Node) -> Node:
        node.meta["val"] = example = tree_map(lambda part: fake_like(part, self._mode, reuse=True), value)
        if is_static(example):
            node.meta["tensor_meta"] = tensor_metadata(example)
        _inherit(node, source)
        return node


def _inherit(node: Node, source: Node) -> None:
    node.meta.update({key: source.meta[key] for key in _INHERITED if key in source.meta})


def fake_like(value: Any, mode: FakeTensorMode, *, reuse: bool = False) -> Any:
    """A contiguous fake tensor like `value`: strides mean nothing once a graph is lowered."""
    if not is_sized(value) or (reuse and getattr(value, "fake_mode", None) is mode):
        return value
    return fake_tensor(mode, torch.empty(value.shape, dtype=value.dtype, device="meta"), value.device)
