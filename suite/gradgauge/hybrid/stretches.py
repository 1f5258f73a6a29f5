"""Finds the stretches of a captured graph that no gradient passes through.

Ops keep their order, so in-place ops, random draws and changes of mode need no further thought.
"""

import itertools
import operator
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from gradgauge.base.compat import example_value, is_transformed, is_weight, leaves, memory_of
from gradgauge.engines.segmented.blocks import Block, in_sequence
from gradgauge.engines.segmented.nodes import is_op, is_static


def stretches(graph: GraphModule) -> tuple[Block, ...]:
    """The graph's ops as blocks, of which those for the engine are free of gradients."""
    ops = [node for node in graph.graph.nodes if is_op(node)]
    free = set(filter(_is_free, ops))
    while True:
        runs = [(is_free, list(nodes)) for is_free, nodes in itertools.groupby(ops, free.__contains__)]
        unfit = [node for is_free, nodes in runs if is_free for node in _unfit(nodes)]
        if not unfit:
            return in_sequence(graph, runs)
        free.difference_update(unfit)


def _tensors(node: Node) -> list[Tensor] | None:
    """What the node gives, if that is only plain tensors."""
    values = leaves(example_value(node))
    plain = (is_static(value) and not hasattr(value, "__tensor_flatten__") for value in values)
    return values if values and all(plain) and not any(map(is_transformed, values)) else None


def _is_free(node: Node) -> bool:
    if node.op == "call_module" or any(_tensors(read) is None for read in node.all_input_nodes):
        return False
    made = _tensors(node.all_input_nodes[0] if node.target is operator.setitem else node)
    return made is not None and not any(value.requires_grad for value in made)


def _unfit(nodes: Sequence[Node]) -> Collection[Node]:
    """The nodes of a run that an engine cannot stand in for, or that are not worth one."""
    inside = set(nodes)
    reads = {read for node in nodes for read in node.all_input_nodes if read not in inside}
    if tuples := {read for read in reads if not isinstance(example_value(read), Tensor)}:
        return [node for node in nodes if tuples.intersection(node.all_input_nodes)]
    # An engine gives copies, and a later write would reach only one of two tensors that shared memory.
    taken = {memory_of(example_value(read)) for read in reads}
    sharing = []
    for node in nodes:
        if all(user in inside for user in node.users):
            continue
        value = example_value(node)
        if not isinstance(value, Tensor) or memory_of(value) in taken:
            sharing.append(node)
        else:
            taken.add(memory_of(value))
    if sharing:
        return sharing
    computes = any(
        example_value(read).dtype.is_floating_point or example_value(read).dtype is torch.uint8
        for read in reads
    )
    return () if any(map(is_weight, reads)) or (computes and len(nodes) > 1) else nodes
