"""The walk over an autograd graph."""

from collections.abc import Iterable

from torch import Tensor


def leaves_under(results: Iterable[Tensor]) -> dict[int, Tensor]:
    """By `id`, the leaves that require grad and that a backward from these tensors would reach."""
    results = list(results)
    found = {id(result): result for result in results if result.is_leaf and result.requires_grad}
    waiting, seen = [result.grad_fn for result in results], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            if node.name().endswith("AccumulateGrad"):
                found[id(node.variable)] = node.variable  # type: ignore[attr-defined]
    return found
