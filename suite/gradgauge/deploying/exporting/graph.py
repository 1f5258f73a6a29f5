"""A compiled call as one graph from tensors to tensors, with the weights inside."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from gradgauge.base import compat
from gradgauge.base.objects import pytree
from gradgauge.base.objects.introspection import positional_names
from gradgauge.base.objects.reach import unused_name
from gradgauge.case import Inputs
from gradgauge.case.prepared import named_arguments
from gradgauge.deploying.exporting.sizes import ServedSizes
from gradgauge.engines import Engine
from gradgauge.engines.segmented.nodes import is_size, placeholders
from gradgauge.engines.symbols import Size, evaluate
from gradgauge.errors import UsageError
from gradgauge.joint.autograd.executable import BuildCache
from gradgauge.joint.cache.last_call import Example, Modes
from gradgauge.joint.cache.recompile import Shapes
from gradgauge.joint.cache.trace_cache import Options, TraceCache
from gradgauge.joint.call import CallInputs
from gradgauge.joint.epilogue.actions import Return
from gradgauge.joint.epilogue.templates import Filling
from gradgauge.joint.ir.lines import located
from gradgauge.joint.ir.sizes import laid_out
from gradgauge.joint.ir.to_fx import Lowered, lower
from gradgauge.joint.trace import Trace

SIZES_KEY = "gradgauge.sizes"


@dataclass(frozen=True)
class FlatFunction:
    """The function as the file will be: from the call's tensors to the result's, with no autograd graph."""

    fn: Callable[..., Any]
    skeleton: Any
    modes: Modes

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = pytree.with_tensors(self.skeleton, tensors)
        with self.modes.restored():
            result = self.fn(*args, **kwargs)
        return tuple(laid_out(tensor.detach(), None) for tensor in pytree.tensors(result))


@dataclass(frozen=True)
class ExportedGraph:
    """`lowered.graph` takes the value of each symbol, and then the tensors.

    Attributes:
        shapes: Those of the tensors. A `Size` is a bare symbol.
        holds: The sizes for which the Python code takes the traced path, given that each is at least 2.
        comparisons: The tests that the Python code made of the sizes, each with its traced answer.
        unrewritten: If the derivatives are rewritten, the last output says whether they are finite. Where
            they are not, the file must run this graph to give eager's results.
    """

    function: FlatFunction
    lowered: Lowered
    example: Sequence[Tensor]
    shapes: Sequence[tuple[int | Size, ...]]
    holds: str
    comparisons: str
    input_names: Sequence[str]
    unrewritten: "ExportedGraph | None"

    def served_sizes(self) -> ServedSizes:
        """With all that has been assumed so far: by the Python code, and by each step of lowering."""
        sizes = {
            (place, dim): self.lowered.symbols[repr(size)]
            for place, shape in enumerate(self.shapes)
            for dim, size in enumerate(shape)
            if isinstance(size, Size)
        }
        unbounded = ServedSizes.of(self.input_names, {key: compat.example_of(x) for key, x in sizes.items()})
        formulas = {key: compat.expression(size) for key, size in sizes.items()}
        tied = {compat.symbol_of(size): formulas[key] for key, size in sizes.items()}
        facts = compat.assumptions(self.lowered.mode)
        served = unbounded.narrowed(formulas, (fact.xreplace(tied) for fact in facts))
        return served & self.unrewritten.served_sizes() if self.unrewritten else served


@dataclass(frozen=True)
class Written:
    """A file's content, what opens such a file as a function, and the sizes outside which it raises.

    `serving` gives the same file for wider sizes, in a format whose kernels do not depend on them.
    """

    content: bytes
    load: Callable[[Path], Callable[..., Sequence[Tensor]]]
    sizes: ServedSizes
    serving: Callable[[ServedSizes], "Written"] | None = None


def sizes_of(shapes: Sequence[Sequence[int | Size]], tensors: Sequence[Tensor]) -> dict[str, Any]:
    pairs = (
        pair for shape, x in zip(shapes, tensors, strict=True) for pair in zip(shape, x.shape, strict=True)
    )
    return {repr(traced): size for traced, size in pairs if isinstance(traced, Size)}


class _Chosen(Shapes):
    """Keeps symbolic just the dimensions that were in the compiled call."""

    def __init__(self, by_id: set[tuple[int, int]]) -> None:
        self._by_id = by_id

    def free(self, call: CallInputs, names: Sequence[str], every: bool) -> set[tuple[int, int]]:
        places = {id(tensor): place for place, tensor in enumerate(call.tensors)}
        return {(places[key], dim) for key, dim in self._by_id}


def trace(fn: Callable[..., Any], example: Example, engine: Engine, options: Options) -> ExportedGraph:
    """Nothing that it returns requires grad, so the graph saves nothing for a backward."""
    given = pytree.tensors(example.arguments)
    tensors = [laid_out(x.detach(), None).requires_grad_(x.requires_grad) for x in given]
    skeleton = pytree.map_tensors(lambda _: torch.empty(0), example.arguments)
    function = FlatFunction(fn, skeleton, example.modes)
    copies = dict(zip(map(id, given), tensors, strict=True))
    cache = TraceCache(function, BuildCache(engine, asserts=False), options)
    cache.shapes = _Chosen({(id(copies[key]), dim) for key, dim in example.free})
    call, plan = cache.new_plan(tuple(tensors), {})
    traced, first = plan.trace, len(call.state.tensors)
    _refuse_what_needs_python(traced)

    program, feed = traced.graph.executable.program, traced.graph.feed
    values = [*call.tensors, *traced.graph.constants_at(plan.sizes)]
    (result,) = (action.result for action in traced.epilogue if isinstance(action, Return))
    outputs = result.fill(Filling(program.outputs, ((), (), ()), plan.sizes, {}))  # type: ignore[arg-type]
    if not outputs:
        raise UsageError("Cannot export a function that returns no tensor. Return its results as tensors.")
    is_finite = [program.outputs[condition.output] for condition in traced.guards.conditions]
    unrewritten = trace(fn, example, engine, replace(options, rewrite=False)) if is_finite else None
    lowered = lower(replace(program, outputs=(*outputs, *is_finite)), plan.sizes, symbolic=True)
    names = _input_names(fn, Inputs(*example.arguments))
    shapes = [guard.shape for guard in traced.guards.tensors[first:]]
    detached = [tensor.detach() for tensor in tensors]
    holds = traced.guards.shapes.holds
    found = ExportedGraph(
        function, lowered, detached, shapes, holds, traced.guards.holds_op_by_op, names, unrewritten
    )
    nodes = dict(zip(feed, (node for node in placeholders(lowered.graph) if not is_size(node)), strict=True))
    arguments = {n: nodes.pop(first + n) for n in range(len(tensors)) if first + n in nodes}
    _put_in_order(found, arguments)
    _fold(lowered.graph, {node: values[place] for place, node in nodes.items()})
    return found


def _refuse_what_needs_python(traced: Trace) -> None:
    def refuse(cause: str, remedy: str) -> None:
        raise UsageError(f"Cannot export: {cause}. {remedy}.")

    for prologue in traced.prologue.steps:
        refuse(f"a size depends on the data{located(prologue.line)}", "Compute that part outside")
    for condition in traced.guards.branches:
        refuse(f"Python reads a tensor's value{located(condition.line)}", "Use torch.where in its place")
    for write in traced.writes:
        name = traced.guards.names[write.input].removeprefix("fn.")
        refuse(f"the call changes {name} in place", "Call eval() on the model, or write into a clone")
    if traced.graph.executable.program.draws:
        refuse("the call draws random numbers", "Call eval() on the model, or pass those numbers in")


def _input_names(fn: Callable[..., Any], inputs: Inputs) -> list[str]:
    names: dict[str, None] = {}
    for root, argument in named_arguments(positional_names(fn), inputs):
        for name, leaf in pytree.named_leaves(argument, root):
            if isinstance(leaf, Tensor):
                plain = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
                names[unused_name(plain, names).replace("'", "_")] = None
    return list(names)


def _put_in_order(found: ExportedGraph, used: dict[int, fx.Node]) -> None:
    """The file takes every tensor of the call, whether or not it reads it."""
    lowered = found.lowered
    symbols: dict[str, Any] = lowered.symbols
    graph = lowered.graph.graph

    def add(name: str, value: Any) -> fx.Node:
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            node = graph.placeholder(name)
        node.meta["val"] = value
        return node

    for symbol, size in sizes_of(found.shapes, found.example).items():
        if symbol not in symbols:
            symbols[symbol] = add(symbol, compat.new_size(lowered.mode, symbol, size)).meta["val"]
    bool(evaluate(found.holds, symbols))  # adds the guards
    for place, (name, example) in enumerate(zip(found.input_names, found.example, strict=True)):
        shape = [symbols.get(repr(size), size) for size in found.shapes[place]]
        with lowered.mode:
            node = add(name, torch.empty(shape, dtype=example.dtype, device=example.device))
        if place in used:
            used[place].replace_all_uses_with(node)
            graph.erase_node(used[place])


def _fold(module: fx.GraphModule, weights: dict[fx.Node, Tensor]) -> None:
    """Compute once what depends on the weights alone, and hold the results as constants."""
    graph, known = module.graph, {node: weight.detach() for node, weight in weights.items()}
    graph.eliminate_dead_code()
    for node in graph.nodes:
        reads, made = node.all_input_nodes, node.meta.get("val")
        is_constant = reads and isinstance(made, Tensor) and all(read in known for read in reads)
        # A broadcast costs less than its copy.
        if is_constant and node.meta["val"].numel() <= sum(known[read].numel() for read in reads):
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*args, **kwargs)
    numbers = count()
    with graph.inserting_after(placeholders(module)[-1]):
        for node in reversed(known):
            if node.users:
                module.register_buffer(name := f"weight_{next(numbers)}", known[node].clone())
                node.replace_all_uses_with(graph.get_attr(name), propagate_meta=True)
            graph.erase_node(node)
    module.recompile()
