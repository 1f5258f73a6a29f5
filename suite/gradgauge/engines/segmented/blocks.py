"""A graph's ops in blocks that run one after another, and each block as a graph of its own."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from gradgauge.engines.segmented.nodes import constant, is_item, is_op, is_random

# For each engine block, the number in its name and its nodes.
Groups = Mapping[int, Collection[Node]]


@dataclass(frozen=True)
class Block:
    """Nodes in the graph's order. The name is the one that Torch-TensorRT gives such a block."""

    name: str
    nodes: tuple[Node, ...]
    in_engine: bool


@dataclass(frozen=True)
class Piece:
    """A block as a graph, with the nodes of the whole that it takes and gives."""

    graph: GraphModule
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]


@dataclass(frozen=True)
class Split:
    """A lowered graph, its blocks in running order, and why the engine does not take some nodes."""

    graph: GraphModule
    blocks: tuple[Block, ...]
    refusals: Mapping[Node, str]


def cut_out(whole: GraphModule | None, nodes: Sequence[Node], outputs: Sequence[Node] | None = None) -> Piece:
    """These nodes as a graph that keeps their names.

    It shares the constants of `whole` that they read; without `whole`, those are inputs too. By
    default it gives every value that another node uses.
    """
    inside = set(nodes)
    read = list(dict.fromkeys(near for node in nodes for near in node.all_input_nodes if near not in inside))
    inputs = tuple(node for node in read if node.op != "get_attr" or whole is None)
    if outputs is None:
        outputs = [node for node in nodes if any(user not in inside for user in node.users)]
    graph = Graph()
    made: dict[Node, Node] = {}
    constants: dict[str, Any] = {}
    for node in inputs:
        made[node] = graph.placeholder(node.name)
    for node in read:
        if whole is not None and node.op == "get_attr":
            constants[node.name] = constant(whole, node)
            made[node] = graph.get_attr(node.name)
    for node, copy in made.items():
        copy.meta = dict(node.meta)
    for node in nodes:
        made[node] = graph.node_copy(node, made.__getitem__)
        if whole is not None and node.op == "call_module":
            constants[str(node.target)] = constant(whole, node)
    graph.output(tuple(made[node] for node in outputs))
    return Piece(GraphModule(constants, graph), inputs, tuple(outputs))


def in_sequence(graph: GraphModule, runs: Sequence[tuple[bool, Collection[Node]]]) -> tuple[Block, ...]:
    """Blocks from runs that are already in running order, each with whether it is an engine's."""
    members = _with_items(graph, {node: index for index, (_, nodes) in enumerate(runs) for node in nodes})
    return tuple(
        Block(f"_run_on_{'acc' if in_engine else 'gpu'}_{index}", tuple(members[index]), in_engine)
        for index, (in_engine, _) in enumerate(runs)
        if index in members
    )


def alternating(graph: GraphModule, takes: Callable[[Node], bool], smallest: int) -> tuple[Block, ...]:
    """Few blocks, found in one pass: each op joins the earliest block of its kind that it can."""
    ops = [node for node in graph.graph.nodes if is_op(node)]
    first = all(takes(node) for node in ops if not any(map(is_op, node.all_input_nodes)))
    turns: dict[Node, int] = {}
    for node in ops:
        earliest = max((turns.get(read, 0) for read in node.all_input_nodes), default=0)
        turns[node] = earliest + (takes(node) != (first == (earliest % 2 == 0)))
    runs: list[tuple[bool, list[Node]]] = []
    for _, nodes in sorted(_with_items(graph, turns).items()):
        in_engine = takes(nodes[0]) and len(nodes) >= smallest
        if runs and not in_engine and not runs[-1][0]:
            runs[-1][1].extend(nodes)
        else:
            runs.append((in_engine, nodes))
    return in_sequence(graph, runs)


def largest_groups(graph: GraphModule, takes: Callable[[Node], bool], smallest: int) -> Groups:
    """Groups that are as large as can be without a cycle, by torch's own partitioner."""
    support = create_op_support(lambda _, node: is_op(node) and takes(node))
    found = CapabilityBasedPartitioner(graph, support, allows_single_node_partition=True).propose_partitions()
    return dict(enumerate(group.nodes for group in found if len(group.nodes) >= smallest))


def around(graph: GraphModule, groups: Groups) -> tuple[Block, ...]:
    """The groups in an order that can run, with the other ops gathered into blocks between them."""
    owners: dict[Node, Any] = {node: node for node in graph.graph.nodes if is_op(node)}
    owners.update({node: number for number, nodes in groups.items() for node in nodes if is_op(node)})
    units = _with_items(graph, owners)
    owners = {node: unit for unit, nodes in units.items() for node in nodes}
    followers = {
        unit: list(dict.fromkeys(owners[user] for node in nodes for user in node.users if user in owners))
        for unit, nodes in units.items()
    }
    waiting = Counter(after for unit, afters in followers.items() for after in afters if after != unit)
    ready: dict[bool, deque[Any]] = {True: deque(), False: deque()}
    for unit in units:
        if not waiting[unit]:
            ready[isinstance(unit, int)].append(unit)
    position = {node: index for index, node in enumerate(graph.graph.nodes)}
    runs: list[tuple[Any, list[Node]]] = []
    while ready[True] or ready[False]:
        # A block in PyTorch takes every op that is ready before another engine runs.
        unit = (ready[False] or ready[True]).popleft()
        if isinstance(unit, int) or not runs or runs[-1][0] is not None:
            runs.append((unit if isinstance(unit, int) else None, []))
        runs[-1][1].extend(units[unit])
        for after in followers[unit]:
            waiting[after] -= 1
            if not waiting[after] and after != unit:
                ready[isinstance(after, int)].append(after)
    return tuple(
        Block(
            f"_run_on_gpu_{index}" if number is None else f"_run_on_acc_{number}",
            tuple(sorted(nodes, key=position.__getitem__)),
            number is not None,
        )
        for index, (number, nodes) in enumerate(runs)
    )


@contextmanager
def draws_in_order(graph: GraphModule) -> Iterator[None]:
    """While a partitioner looks, each random op depends on the one before, so none can overtake."""
    chained = [
        (later, later.kwargs, earlier) for earlier, later in pairwise(filter(is_random, graph.graph.nodes))
    ]
    for node, kwargs, earlier in chained:
        node.kwargs = {**kwargs, "after": earlier}
    try:
        yield
    finally:
        for node, kwargs, _ in chained:
            node.kwargs = kwargs


def _with_items(graph: GraphModule, owners: Mapping[Node, Any]) -> dict[Any, list[Node]]:
    """Each owner's nodes in the graph's order. A `getitem` goes with its op: no tuple leaves a block."""
    placed: dict[Node, Any] = {}
    members: dict[Any, list[Node]] = {}
    for node in filter(is_op, graph.graph.nodes):
        placed[node] = placed.get(node.all_input_nodes[0], owners[node]) if is_item(node) else owners[node]
        members.setdefault(placed[node], []).append(node)
    return members
