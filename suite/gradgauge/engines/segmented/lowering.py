"""Rewrites a graph in the ops that an engine has.

Each node is replaced on its own, and only by a replacement that the engine can run whole. So an op
that is beyond help stays one op in PyTorch, and every new node keeps its source line.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from gradgauge.base.compat import FakeTensorMode, OpOverload, leaves, schema, torch_decompositions
from gradgauge.engines.decompositions import LACKING, PLAINER, promoted
from gradgauge.engines.decompositions.convolution import per_axis
from gradgauge.engines.ops import aten_op, aten_ops, by_op
from gradgauge.engines.segmented import layout
from gradgauge.engines.segmented.nodes import (
    argument,
    constant,
    for_reshape,
    is_item,
    is_random,
    is_size,
    is_sized,
    results,
    shape_of,
    values_around,
    view_root,
)
from gradgauge.engines.segmented.writer import GraphWriter, fake_like

aten = torch.ops.aten
Rule = Callable[..., Any]

_DEEPEST = 10
_ALIASES = aten_ops("alias.default", "detach.default", "lift_fresh.default", "lift_fresh_copy.default")
_POOLS = by_op(
    {
        "max_pool2d_with_indices.default": "max_pool2d.default",
        "max_pool3d_with_indices.default": "max_pool3d.default",
    }
)
_VIEWS = aten_ops("view.default", "_unsafe_view.default")
_RESHAPES = aten_ops(
    "view.default",
    "_unsafe_view.default",
    "_reshape_alias.default",
    "_reshape_copy.default",
    "squeeze.default",
    "squeeze.dim",
    "squeeze.dims",
)


class Lowering:
    """Lowers graphs for one engine, and remembers each replacement for the layers that repeat.

    Args:
        accepts: Whether the engine runs a node as it is.
        own_rules: The engine's own decompositions, tried after gradgauge's and before torch's.
        kept: Ops that are never rewritten, because the user wants them in PyTorch.
        mode: The graph's own fake mode, if its sizes are symbolic. It learns what each rule assumes of them.
    """

    def __init__(
        self,
        accepts: Callable[[Node], bool],
        own_rules: dict[Any, Rule],
        kept: frozenset[Any],
        mode: FakeTensorMode | None = None,
    ) -> None:
        self._accepts = accepts
        self._own_rules = own_rules
        self._kept = kept
        self._mode = mode or FakeTensorMode(allow_non_fake_inputs=True)
        self._replacements: dict[str, GraphModule | None] = {}
        self._depth = 0

    def __call__(self, graph: GraphModule) -> GraphModule:
        graph.graph.eliminate_dead_code()
        writer = GraphWriter(self._mode)
        made: dict[Node, Any] = {}
        for node in graph.graph.nodes:
            if node.op != "output":
                made[node] = self._lower(graph, node, made, writer)
        outputs = map_arg(results(graph), made.__getitem__)
        if not self._depth:
            outputs = _unshared(results(graph), outputs, made, writer)
        return writer.finish(outputs)

    def _lower(self, graph: GraphModule, node: Node, made: dict[Node, Any], writer: GraphWriter) -> Any:
        given = writer.input(node) if node.op == "placeholder" else None
        if is_size(node):
            return writer.size(node.meta["val"])
        if given is not None:
            return given
        if node.op == "get_attr":
            return writer.constant(constant(graph, node), node)
        args: Any = map_arg(node.args, made.__getitem__)
        kwargs = map_arg(node.kwargs, made.__getitem__)
        if node.target is operator.getitem and isinstance(args[0], list):
            return args[0][args[1]]
        if node.target is aten_op("_assert_tensor_metadata.default"):
            # It held when the graph was traced, and the caller guards sizes and dtypes.
            return None
        if node.target in _ALIASES:
            return args[0]
        if is_random(node):
            if (
                node.target is aten.native_dropout.default
                and node.target not in self._kept
                and _is_rewritable(node)
            ):
                return self._dropout(node, args[0], writer)
            args = layout.as_drawn(node, args, writer.call)
        elif node.target in layout.STRIDED:
            return self._strided(node, made, writer)
        elif node.target not in self._kept and _is_rewritable(node):
            value = node.meta["val"]
            if isinstance(value, Tensor) and not value.numel():
                return _empty(node, writer)
            if node.target in _RESHAPES:
                if shape_of(args[0]) == shape_of(node):
                    return args[0]
                return writer.call(aten.reshape.default, (args[0], for_reshape(value.shape)), {}, node)
            if (pooled := self._values_only(node, args, writer)) is not None:
                return [pooled, None]
            if (replacement := self._replacement(node)) is not None:
                parts = writer.splice(replacement, [made[read] for read in node.all_input_nodes], node)
                return parts[0] if isinstance(value, Tensor) else parts
        elif node.target in _VIEWS and node.target not in self._kept:
            # Lowering changes strides, and a view refuses some that a reshape takes.
            return writer.call(aten.reshape.default, args, kwargs, node)
        return writer.call(node.target, args, kwargs, node)

    def _strided(self, node: Node, made: dict[Node, Any], writer: GraphWriter) -> Any:
        if (found := layout.by_position(node)) is None:
            return layout.in_torch(node, made, writer.call)
        rule, reads = found
        replacement = self._nested(self._trace(rule, reads))
        return writer.splice(replacement, [made[read] for read in reads], node)[0]

    def _dropout(self, node: Node, x: Node, writer: GraphWriter) -> list[Any]:
        """PyTorch draws the mask without reading `x`, so all draws come first and cut no engine in two."""
        read, (rate, _) = node.all_input_nodes[0], node.args[1:]
        drawn = writer.call(node.target, (layout.blank(read, writer.call), *node.args[1:]), {}, node)
        mask = writer.item(drawn, 1)
        scale = 0.0 if rate == 1 else 1 / (1 - rate)  # type: ignore[operator]
        applied = self._nested(self._trace(lambda x, mask: (x * mask.to(x.dtype) * scale,), [x, mask]))
        return [*writer.splice(applied, [x, mask], node), mask]

    def _values_only(self, node: Node, args: Sequence[Any], writer: GraphWriter) -> Node | None:
        """Max pooling as the engine's own layer, where nothing needs its indices."""
        if node.target not in _POOLS or _used_parts(node) != [0]:
            return None
        if argument(node, "ceil_mode") or set(per_axis(argument(node, "dilation"), 1)) != {1}:
            return None
        count = len(argument(node, "kernel_size"))
        if count != args[0].meta["val"].dim() - 2:
            return None
        window = [
            per_axis(argument(node, name) or args[1], count) for name in ("kernel_size", "stride", "padding")
        ]
        pooled = writer.call(_POOLS[node.target], (args[0], *window), {}, next(iter(node.users)))
        return pooled if pooled.target in self._kept or self._accepts(pooled) else None

    def _replacement(self, node: Node) -> GraphModule | None:
        key = _signature(node)
        if key not in self._replacements:
            # Set first, so that rules which lead back to the same op come to an end.
            self._replacements[key] = None
            if self._depth < _DEEPEST:
                self._replacements[key] = next(self._runnable_replacements(node), None)
        return self._replacements[key]

    def _runnable_replacements(self, node: Node) -> Iterator[GraphModule]:
        for rule in self._rules(node):
            try:
                traced = self._trace(_applied(rule, node), node.all_input_nodes)
            except Exception:
                # A rule declines by NotImplemented, or by any error that its author chose.
                continue
            if not _stands_for(traced, node):
                continue
            lowered = self._nested(traced)
            ops = (new for new in lowered.graph.nodes if new.op == "call_function" and not is_item(new))
            if all(new.target in self._kept or self._accepts(new) for new in ops):
                yield lowered

    def _rules(self, node: Node) -> Iterator[Rule]:
        if (cast := promoted(node)) is not None:
            yield cast
        if node.target in PLAINER:
            yield PLAINER[node.target]
        if not self._accepts(node):
            yield from (table[node.target] for table in (LACKING, self._own_rules) if node.target in table)
            yield from torch_decompositions(node.target)  # type: ignore[arg-type]

    def _trace(self, rule: Rule, reads: Sequence[Node]) -> GraphModule:
        examples = [fake_like(read.meta["val"], self._mode) for read in reads]
        traced = make_fx(rule, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)
        targets = (node.target for node in traced.graph.nodes if isinstance(node.target, OpOverload))
        if any(schema(target).is_mutable for target in targets):
            pure = torch.func.functionalize(traced)
            traced = make_fx(pure, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)
        return traced

    def _nested(self, traced: GraphModule) -> GraphModule:
        self._depth += 1
        try:
            return self(traced)
        finally:
            self._depth -= 1


def _empty(node: Node, writer: GraphWriter) -> Node:
    """A constant would fix its other sizes, where they are symbolic."""
    value, shape = node.meta["val"], shape_of(node)
    kind = {"dtype": value.dtype, "device": value.device}
    if all(isinstance(size, int) for size in shape):
        return writer.constant(torch.empty(shape, **kind), node)  # type: ignore[arg-type]
    return writer.call(aten.full.default, (list(value.shape), 0), kind, node)


def _is_rewritable(node: Node) -> bool:
    made = leaves(node.meta.get("val"))
    if not isinstance(node.target, OpOverload) or not any(isinstance(value, Tensor) for value in made):
        return False
    reads_tensors = all(
        is_size(read) or isinstance(read.meta.get("val"), Tensor) for read in node.all_input_nodes
    )
    return reads_tensors and all(value is None or is_sized(value) for value in values_around(node))


def _used_parts(node: Node) -> list[int]:
    if all(user.target is operator.getitem for user in node.users):
        return sorted({user.args[1] for user in node.users})  # type: ignore[misc]
    return list(range(len(node.meta["val"])))


def _signature(node: Node) -> str:
    reads = node.all_input_nodes

    def described(read: Node) -> Any:
        value = read.meta["val"]
        kind = value if is_size(read) else f"{tuple(value.shape)}{value.dtype}{value.device}"
        return f"%{reads.index(read)}{kind}"

    used = None if isinstance(node.meta["val"], Tensor) else _used_parts(node)
    return repr((node.target, map_arg((node.args, node.kwargs), described), used))


def _applied(rule: Rule, node: Node) -> Rule:
    """`rule` as a function of the tensors that `node` reads, giving only the results in use."""

    def apply(*tensors: Tensor) -> tuple[Any, ...]:
        given = dict(zip(node.all_input_nodes, tensors, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        made = rule(*args, **kwargs)
        if made is NotImplemented:
            raise NotImplementedError
        if isinstance(node.meta["val"], Tensor):
            return (made,)
        used = _used_parts(node)
        return tuple(part if index in used else None for index, part in enumerate(made))

    return apply


def _stands_for(traced: GraphModule, node: Node) -> bool:
    """Whether a replacement gives the sizes and dtypes of the op. Not all of torch's do."""
    wanted, given = node.meta["val"], results(traced)
    parts = (
        {0: wanted} if isinstance(wanted, Tensor) else {index: wanted[index] for index in _used_parts(node)}
    )
    for index, value in parts.items():
        made = given[index].meta.get("val") if isinstance(given[index], Node) else None
        if value is not None and not (
            isinstance(made, Tensor) and (made.shape, made.dtype) == (value.shape, value.dtype)
        ):
            return False
    return True


def _unshared(
    before: list[Any], after: Sequence[Any], made: dict[Node, Any], writer: GraphWriter
) -> list[Any]:
    """The outputs, with a copy wherever lowering made one share memory that it had to itself."""
    owners = {new: old for old, new in made.items() if old.op == "placeholder"}
    outputs = []
    for old, new in zip(before, after, strict=True):
        # A constant that is an output is copied when the graph runs.
        if isinstance(new, Node) and new.op != "get_attr" and isinstance(new.meta["val"], Tensor):
            root, owner = view_root(new), view_root(old)
            if root.op == "get_attr" or owners.setdefault(root, owner) is not owner:
                new = writer.copy(new)
        outputs.append(new)
    return outputs
