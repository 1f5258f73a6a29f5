"""Exact rewrites around ONNX Runtime's broadcasting, which calls a kernel for each stretch of the last axis.

A column of distances has stretches of one element, and takes ten times as long as the same values in a row.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from gradgauge.engines.ops import aten_ops
from gradgauge.engines.segmented.nodes import for_reshape, is_size, shape_of
from gradgauge.engines.symbols import Size

aten = torch.ops.aten
_ARITHMETIC = aten_ops("add", "sub", "rsub", "mul", "div", "pow")


def lengthen_stretches(graph: Graph) -> None:
    for node in list(graph.nodes):
        if getattr(node.target, "overloadpacket", None) in _ARITHMETIC and not any(
            map(is_size, node.all_input_nodes)
        ):
            _skip_expansion(node)
            _as_row(node)


def _skip_expansion(node: Node) -> None:
    """The op broadcasts by itself, if its other operand has the full size."""
    for read in node.all_input_nodes:
        if read.target is aten.expand.default:
            source = read.all_input_nodes[0]
            others = [shape_of(other) for other in node.all_input_nodes if other is not read]
            # Without dimensions, it would have less say in the result's dtype.
            if others == [shape_of(node)] and shape_of(source):
                node.replace_input_with(read, source)


def _as_row(node: Node) -> None:
    shape, graph = shape_of(node), node.graph
    if len(node.all_input_nodes) != 1 or len(shape) < 2 or shape[-1] != 1:
        return
    if sum(isinstance(size, Size) for size in shape) > 1:
        return
    (column,) = node.all_input_nodes
    with graph.inserting_before(node):
        node.replace_input_with(column, _reshaped(column, [-1]))
    with graph.inserting_after(node):
        restored = _reshaped(node, for_reshape(node.meta["val"].shape))
    node.replace_all_uses_with(restored, lambda user: user is not restored)
    node.meta["val"] = node.meta["val"].reshape(-1)


def _reshaped(node: Node, shape: list[Any]) -> Node:
    made = node.graph.call_function(aten.reshape.default, (node, shape))
    made.meta = {**node.meta, "val": node.meta["val"].reshape(shape)}
    return made
