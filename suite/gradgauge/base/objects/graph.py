"""The walk over an autograd graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def nodes_under(results: Iterable[Tensor]) -> Iterator[Any]:
    """The nodes that a backward from these tensors would run."""
    waiting, seen = [result.grad_fn for result in results], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            yield node


def leaves_under(results: Iterable[Tensor]) -> dict[int, Tensor]:
    """By `id`, the leaves that require grad and that a backward from these tensors would reach."""
    results = list(results)
    found = [result for result in results if result.is_leaf and result.requires_grad]
    found += [node.variable for node in nodes_under(results) if node.name().endswith("AccumulateGrad")]
    return {id(leaf): leaf for leaf in found}


def is_reentrant_checkpoint(node: Any) -> bool:
    return node.name() == "CheckpointFunctionBackward"
