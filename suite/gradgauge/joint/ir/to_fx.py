"""A program as the fx graph that engines take."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from gradgauge.base import compat
from gradgauge.base.compat import symbol_of
from gradgauge.engines.symbols import Size, Sizes, all_of
from gradgauge.joint.ir import fake_kernels
from gradgauge.joint.ir.program import VIEW, Instruction, Program, Ref, find_op
from gradgauge.joint.ir.sizes import dense_strides, mapped

aten = torch.ops.aten


@dataclass(frozen=True)
class Lowered:
    """`graph` takes the value of each of `symbols`, then the program's inputs."""

    graph: fx.GraphModule
    symbols: dict[str, torch.SymInt]
    numbers: dict[str, int]
    mode: compat.FakeTensorMode

    def assumptions(self) -> str:
        """For which sizes the graph holds, with whatever an engine has assumed while building it."""
        names = [symbol_of(size) for size in self.symbols.values()]
        known = [fact for fact in compat.assumptions(self.mode) if fact.free_symbols <= set(names)]
        arguments = ", ".join(map(str, names))
        return f"(lambda {arguments}: {all_of(known)})({', '.join(self.symbols)})"


def lower(program: Program, sizes: Sizes, symbolic: bool, names: Sequence[str] = ()) -> Lowered:
    """Sizes stay symbolic, with `sizes` as examples, or are fixed at `sizes`."""
    builder = _Builder(sizes)
    with compat.faking(builder.mode), torch.no_grad():
        for symbol in program.symbols if symbolic else ():
            builder.add_symbol(symbol)
        for number, spec in enumerate(program.inputs):
            shape = [builder.size(size) for size in spec.shape]
            node = builder.graph.placeholder(names[number] if names else f"primals_{number}")
            node.meta["val"] = torch.empty_strided(
                shape, dense_strides(shape, spec.order), dtype=spec.dtype, device=spec.device
            )
            builder.nodes[number] = node
        for step in program.steps:
            builder.add_step(step)
    builder.graph.output(tuple(builder.nodes[number] for number in program.outputs))
    for node in builder.graph.find_nodes(op="call_function", target=operator.getitem):
        if not node.users:
            builder.graph.erase_node(node)
    return Lowered(
        fx.GraphModule(torch.nn.Module(), builder.graph),
        {str(symbol): size for symbol, size in builder.symbols.items()},
        {node.name: number for number, node in builder.nodes.items()},
        builder.mode,
    )


def _value(argument: Any) -> Any:
    return mapped(lambda leaf: leaf.meta["val"] if isinstance(leaf, fx.Node) else leaf, argument)


class _Builder(fx.proxy.GraphAppendingTracer):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__(fx.Graph())
        fake_kernels.register()
        self.mode = compat.new_fake_mode()
        self.sizes = sizes
        self.nodes: dict[int, fx.Node] = {}
        self.symbols: dict[sympy.Symbol, torch.SymInt] = {}
        self._proxies: dict[sympy.Symbol, fx.Proxy] = {}
        self._arithmetic: dict[Size, fx.Node] = {}

    def add_symbol(self, symbol: sympy.Symbol) -> None:
        node = self.graph.placeholder(f"primals_{symbol}")
        node.meta["val"] = compat.new_size(self.mode, str(symbol), self.sizes[str(symbol)])
        self.symbols[symbol], self._proxies[symbol] = node.meta["val"], fx.Proxy(node, self)

    def size(self, size: int | Size) -> Any:
        if not isinstance(size, Size):
            return size
        return compat.compute(size.expr, self.symbols) if self.symbols else size.at(self.sizes)

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> fx.Node:
        """Also reached by arithmetic on the proxies of sizes."""
        value = target(*_value(args), **_value(kwargs))
        node = self.graph.call_function(target, tuple(args), kwargs)
        node.meta["val"] = value
        return node

    def add_step(self, step: Instruction) -> None:
        args, kwargs = mapped(self._argument, step.args), mapped(self._argument, step.kwargs)
        count = len(self.graph.nodes)
        try:
            node = self.create_node("call_function", find_op(step.op), args, kwargs)
        except (RuntimeError, ValueError):
            if step.op != VIEW:
                raise
            layout = {"memory_format": torch.contiguous_format}
            args[0] = self.create_node("call_function", aten.clone.default, args[:1], layout)
            node = self.create_node("call_function", aten.view.default, args, kwargs)
        several = not isinstance(node.meta["val"], Tensor)
        for place, number in enumerate(step.results):
            if number is not None:
                picked = several and self.create_node("call_function", operator.getitem, (node, place), {})
                self.nodes[number] = picked or node
        if step.line:
            for new in islice(reversed(self.graph.nodes), len(self.graph.nodes) - count):
                new.meta.update(stack_trace=step.line.as_traceback(), line=str(step.line))

    def _argument(self, leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            return self.nodes[leaf.number]
        if not isinstance(leaf, Size) or not self.symbols:
            return self.size(leaf)
        if leaf not in self._arithmetic:
            self._arithmetic[leaf] = compat.compute(leaf.expr, self._proxies).node
        return self._arithmetic[leaf]
