"""Questions about the nodes of an ATen graph."""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from gradgauge.base.compat import OpOverload, example_of, leaves, schema
from gradgauge.engines.ops import aten_op
from gradgauge.engines.symbols import SYMBOLIC, Size, frozen
from gradgauge.errors import UsageError

# The key in `Node.meta` of the reason why a node must stay in PyTorch, whatever the engine offers.
HELD = "held_in_torch"


def op_name(node: Node) -> str:
    """As `aten.mm.default`."""
    if isinstance(node.target, OpOverload | str):
        return str(node.target)
    home = getattr(node.target, "__module__", None) or "torch"
    return f"{home.lstrip('_')}.{getattr(node.target, '__name__', node.target)}"


def find_ops(names: Iterable[Any]) -> frozenset[Any]:
    """The overloads meant by `relu`, `aten.relu`, `torch.ops.aten.relu.default` or the op itself."""
    found = set()
    for name in [names] if isinstance(names, str) else names:
        parts = str(name).strip().removeprefix("torch.ops.").replace("::", ".").split(".")
        for path in (parts, ["aten", *parts]):
            try:
                op: Any = reduce(getattr, path, torch.ops)
            except (AttributeError, RuntimeError):
                continue
            if isinstance(op, OpOverload):
                found.add(op)
                break
            if len(path) == 2 and callable(op):
                found.update(getattr(op, overload) for overload in op.overloads())
                break
        else:
            raise UsageError(f"There is no op {str(name)!r}. Name one as aten.relu or aten.add.Tensor.")
    return frozenset(found)


def is_op(node: Node) -> bool:
    return node.op.startswith("call_")


def is_item(node: Node) -> bool:
    """Whether it only picks one result of an op that has several."""
    if node.target is not operator.getitem:
        return False
    return isinstance(node.all_input_nodes[0].meta.get("val"), list | tuple)


def argument(node: Node, name: str, default: Any = None) -> Any:
    """The argument of this name in the op's schema, however it was passed."""
    for position, declared in enumerate(schema(node.target).arguments):
        if declared.name == name:
            if position < len(node.args):
                return node.args[position]
            return node.kwargs.get(name, declared.default_value)
    return default


def is_random(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    # Attention and dropout carry the tag even where they draw nothing.
    return argument(node, "dropout_p") != 0 and argument(node, "train") is not False


def view_root(node: Node) -> Node:
    """The node that owns the memory behind this one."""
    while True:
        viewer = node.all_input_nodes[0] if is_item(node) else node
        if not (getattr(viewer.target, "is_view", False) or viewer.target is aten_op("_unsafe_view.default")):
            return node
        node = viewer.all_input_nodes[0]


def values_around(node: Node) -> list[Any]:
    """The example values that the node reads and makes, but for sizes."""
    nearby = (near for near in (*node.all_input_nodes, node) if near is node or not is_size(near))
    return [value for near in nearby for value in leaves(near.meta.get("val"))]


def dtypes_around(node: Node) -> set[torch.dtype]:
    return {value.dtype for value in values_around(node) if isinstance(value, Tensor)}


def is_static(value: Any) -> bool:
    """Whether it is a dense tensor of fixed sizes."""
    return is_sized(value) and all(isinstance(size, int) for size in value.shape)


def placeholders(graph: GraphModule) -> list[Node]:
    return [node for node in graph.graph.nodes if node.op == "placeholder"]


def results(graph: GraphModule) -> list[Any]:
    returned = next(iter(reversed(graph.graph.nodes))).args[0]
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def constant(graph: GraphModule, node: Node) -> Any:
    """What a `get_attr` node reads."""
    return reduce(getattr, str(node.target).split("."), graph)


def is_size(node: Node) -> bool:
    """Whether it is a number that follows from symbolic sizes."""
    return isinstance(node.meta.get("val"), SYMBOLIC)


def is_sized(value: Any) -> bool:
    """Whether it is a dense tensor whose sizes, fixed or symbolic, are known without running anything."""
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return False
    return all(example_of(size) is not None for size in value.shape)


def shape_of(node: Node) -> tuple[int | Size, ...]:
    """Comparing two of these assumes nothing about symbolic sizes."""
    return tuple(map(frozen, node.meta["val"].shape))


def for_reshape(shape: Sequence[Any]) -> list[Any]:
    """A lone symbolic size is left to the op, so that the engine need not compute it."""
    known = [None if isinstance(size := frozen(each), Size) else size for each in shape]
    return [-1 if size is None else size for size in known] if known.count(None) < 2 else list(shape)
