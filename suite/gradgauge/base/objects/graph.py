"""The walk over an autograd graph."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

Edge = tuple[Any, int]
"""A node, and which of its outputs."""


def edges_of(tensors: Iterable[Any]) -> list[Edge]:
    """Of tensors, or of `GradientEdge`s. A leaf's node is None."""
    return [(y.grad_fn if isinstance(y, Tensor) else y.node, y.output_nr) for y in tensors]


def edges_under(start: Iterable[Edge], is_entered: Callable[[Any], bool] | None = None) -> dict[Edge, None]:
    """The edges that a backward from these passes, in order. It stops at a node that is not entered."""
    waiting, edges, seen = list(start), dict[Edge, None](), set()
    while waiting:
        if (node := (edge := waiting.pop())[0]) is not None:
            edges[edge] = None
            if node not in seen and (is_entered is None or is_entered(node)):
                seen.add(node)
                waiting += node.next_functions
    return edges


def leaf_ids(edges: Iterable[Edge]) -> set[int]:
    """Those of the leaves at which some of these edges end."""
    return {id(node.variable) for node, _ in edges if hasattr(node, "variable")}


def nodes_under(results: Iterable[Any], is_entered: Callable[[Any], bool] | None = None) -> list[Any]:
    """The nodes that a backward from these tensors would run."""
    return list(dict.fromkeys(node for node, _ in edges_under(edges_of(results), is_entered)))


def leaves_under(results: Iterable[Any]) -> dict[int, Tensor]:
    """By `id`, the leaves that require grad and that a backward from these tensors would reach."""
    results = list(results)
    found = [y for y in results if isinstance(y, Tensor) and y.is_leaf and y.requires_grad]
    found += [node.variable for node in nodes_under(results) if node.name().endswith("AccumulateGrad")]
    return {id(leaf): leaf for leaf in found}


def is_reentrant_checkpoint(node: Any) -> bool:
    return node.name() == "CheckpointFunctionBackward"
