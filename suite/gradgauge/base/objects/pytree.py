"""Nested arguments and results: containers, TensorDicts, dataclasses and plain objects.

torch's pytree sees only registered types, so a tensor inside a user's own class would go unjudged.
"""

import copy
import enum
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradgauge.base.objects.holders import slots_of

_SEQUENCES = (list, tuple, deque)
_OPAQUE = (Tensor, torch.nn.Module, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)


def is_tensordict(node: Any) -> bool:
    return isinstance(node, Mapping) and hasattr(node, "batch_size") and hasattr(node, "batch_dims")


def children(node: Any) -> dict[Any, Any]:
    """What `node` holds, by key, index or attribute name; nothing for a leaf."""
    if isinstance(node, _OPAQUE):
        return {}
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, _SEQUENCES):
        return dict(enumerate(node))
    held = {**getattr(node, "__dict__", {})}
    if hasattr(node, "__slots__"):
        kind: Any = type(node)
        held.update({name: getattr(node, name) for name in slots_of(kind) if hasattr(node, name)})
    return held


def named_leaves(tree: Any, name: str, _ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every leaf, with the expression that reaches it from `name`."""
    held = children(tree)
    if not held:
        yield name, tree
    elif id(tree) not in _ancestors:
        indexed = isinstance(tree, (Mapping, *_SEQUENCES))
        for key, child in held.items():
            step = f"[{key!r}]" if indexed else f".{key}"
            yield from named_leaves(child, name + step, (*_ancestors, id(tree)))


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for _, leaf in named_leaves(tree, "") if isinstance(leaf, Tensor)]


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    """A copy of the containers, with each tensor changed in the order of `tensors`."""
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def map_leaves(change: Callable[[Any], Any], tree: Any, _ancestors: tuple[int, ...] = ()) -> Any:
    """A copy of the containers, with each leaf changed in the order of `named_leaves`."""
    if isinstance(tree, Tensor):
        return change(tree)
    held = children(tree)
    if not held:
        return change(type(tree)() if type(tree) in (dict, list) else tree)
    if id(tree) in _ancestors:
        return tree
    changed = {key: map_leaves(change, child, (*_ancestors, id(tree))) for key, child in held.items()}
    if type(tree) is dict:
        return changed
    if type(tree) in (list, tuple):
        return type(tree)(changed.values())
    if all(changed[key] is child for key, child in held.items()):
        return tree
    return _rebuilt(tree, changed)


def with_tensors(tree: Any, replacements: Sequence[Tensor]) -> Any:
    """The inverse of `tensors`."""
    remaining = iter(replacements)
    return map_tensors(lambda _: next(remaining), tree)


def _rebuilt(node: Any, held: dict[Any, Any]) -> Any:
    if is_tensordict(node):
        # The new tensors may have another batch size, or none in common.
        sizes = [child.shape[: node.batch_dims] for child in held.values() if hasattr(child, "shape")]
        return type(node)(held, batch_size=sizes[0] if all(size == sizes[0] for size in sizes) else [])
    if isinstance(node, deque):
        return type(node)(held.values(), node.maxlen)
    if isinstance(node, list | tuple):
        values = list(held.values())
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return type(node)(held)  # type: ignore[call-arg]
    fresh = copy.copy(node)
    for key, child in held.items():
        if isinstance(fresh, MutableMapping):
            fresh[key] = child
        else:
            object.__setattr__(fresh, key, child)
    return fresh


def addresses(tensor: Tensor) -> tuple[int, int]:
    """That of its first byte, and the one after its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + span * tensor.element_size()


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
