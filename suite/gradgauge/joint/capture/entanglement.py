"""A graph takes its inputs to be independent of each other. These checks refuse a call where they are not."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from gradgauge.base import compat
from gradgauge.joint.ir.lines import refusal


def refuse_overlap(tensors: Sequence[Tensor], written: Sequence[int], names: Sequence[str]) -> None:
    memories = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    if len(set(memories)) == len(memories):
        return
    users = Counter(filter(None, memories))  # empty tensors all have the address 0
    for place in written:
        if users[memories[place]] < 2:
            continue
        start, stop = _stretch(tensors[place])
        for other, memory in enumerate(memories):
            if other != place and memory == memories[place]:
                other_start, other_stop = _stretch(tensors[other])
                if max(start, other_start) < min(stop, other_stop):
                    cause = f"it changes {names[place]} in place, which shares memory with {names[other]}"
                    raise refusal(cause, "Pass a clone")


def _stretch(tensor: Tensor) -> tuple[int, int]:
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (span * tensor.element_size() if tensor.numel() else 0)


def refuse_related(
    tensors: Sequence[Tensor], targets: Sequence[int], reaching: Sequence[int], names: Sequence[str]
) -> None:
    """The function differentiates in `targets` something that it computes from the inputs in `reaching`.

    Eager would also follow a path from one of the latter to one of the former, through the caller's graph.
    """
    for place in targets:
        if compat.has_hooks(tensors[place]):
            cause = f"it runs autograd itself, which would call the hook on {names[place]}"
            raise refusal(cause, "Remove the hook, or take the gradient outside the compiled function")
    derived = [place for place in reaching if tensors[place].grad_fn]
    if not derived or (len(targets) == 1 and derived == list(targets)):
        return
    nodes = [tensors[place].grad_fn for place in targets]
    oldest = min(compat.node_number(node) if node else -1 for node in nodes)
    waiting = [edge for place in derived for edge in tensors[place].grad_fn.next_functions]  # type: ignore[union-attr]
    edges, seen = set(), set()
    while waiting:
        if (node := (edge := waiting.pop())[0]) is not None:
            edges.add(edge)
            if node not in seen and compat.node_number(node) > oldest:  # or a rollout would be quadratic
                seen.add(node)
                waiting += node.next_functions
    leaves = {id(getattr(node, "variable", None)) for node, _ in edges}
    for place in targets:
        if (tensors[place].grad_fn, tensors[place].output_nr) in edges or id(tensors[place]) in leaves:
            cause = f"it differentiates in {names[place]}, from which another input was computed"
            raise refusal(cause, "Differentiate in a clone of it, or compute that input inside the function")
