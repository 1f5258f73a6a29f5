"""The whole graph as one ONNX model or one TensorRT engine."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, fx

from gradgauge.base import compat
from gradgauge.deploying.exporting.graph import SIZES_KEY, ExportedGraph, Written, sizes_of
from gradgauge.engines.ops import aten_op
from gradgauge.engines.segmented import BuildError, SegmentedEngine
from gradgauge.engines.segmented.nodes import is_op, is_size, is_sized, op_name, placeholders
from gradgauge.engines.segmented.plan import NeedsFixedSizes, Plan
from gradgauge.engines.symbols import Size, frozen
from gradgauge.errors import UsageError

_SIZE = aten_op("sym_size.int")


def _whole(exported: ExportedGraph, engine: SegmentedEngine) -> tuple[fx.GraphModule, dict[str, Any]]:
    """The lowered graph, which takes only the tensors, and the settings that follow from it."""
    graph = engine.lower(exported.lowered.graph)
    for node in filter(is_op, graph.graph.nodes):
        if why := engine.refusal(node):
            raise BuildError(f"{op_name(node)}: {why}")
        for value in filter(is_sized, compat.leaves(node.meta["val"])):
            all(size > 0 for size in value.shape)  # adds the guards: the engines take no empty tensor
    settings = engine.settings_for(graph)
    for node in filter(is_size, placeholders(graph)):
        graph.graph.erase_node(node)
    graph.recompile()
    return graph, settings


def _refusal(engine: SegmentedEngine, error: Exception) -> UsageError:
    cause = f"{engine.name} cannot run the whole graph ({str(error).rstrip('.')})"
    return UsageError(f"Cannot export: {cause}. Export to .pt2, or write that step with other ops.")


def _compute_sizes(graph: fx.Graph) -> None:
    """An engine is handed its sizes by Python. A file must read them from its inputs."""
    tracer, inputs = _SizeTracer(graph), graph.find_nodes(op="placeholder")
    formulas = [node for node in graph.nodes if is_size(node)]
    with graph.inserting_before(inputs[-1].next):
        symbols = {
            formula.expr: fx.Proxy(tracer.create_node("call_function", _SIZE, (node, dim), {}), tracer)
            for node in inputs
            for dim, formula in enumerate(map(frozen, node.meta["val"].shape))
            if isinstance(formula, Size)
        }
        for node in formulas:
            size = frozen(node.meta["val"])  # a plain number, if lowering has fixed it
            node.replace_all_uses_with(
                compat.compute(size.expr, symbols).node if isinstance(size, Size) else size
            )
    graph.eliminate_dead_code()


class _SizeTracer(fx.proxy.GraphAppendingTracer):
    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> fx.Node:
        node = self.graph.call_function(target, tuple(args))
        values: Any = fx.map_arg(node.args, lambda read: read.meta["val"])
        node.meta["val"] = values[0].shape[values[1]] if target is _SIZE else target(*values)
        return node


def write_onnx(exported: ExportedGraph, engine: SegmentedEngine, metadata: Mapping[str, str]) -> Written:
    try:
        with engine.library():
            from gradgauge.deploying.exporting import onnx_file

            graphs = [_whole(each, engine)[0] for each in (exported, exported.unrewritten) if each]
            for graph in graphs:
                _compute_sizes(graph.graph)
            return onnx_file.write(graphs, exported, metadata)
    except BuildError as error:
        raise _refusal(engine, error) from error


def write_plan(exported: ExportedGraph, engine: SegmentedEngine, metadata: Mapping[str, str]) -> Written:
    """A plan has no place for metadata but its name."""
    try:
        with engine.library():
            graph, settings = _whole(exported, engine)
            sizes = exported.served_sizes()
            name = json.dumps({SIZES_KEY: str(sizes), **metadata})
            plan = engine.plan(graph, **settings, name=name, checks=(sizes.dimensions, sizes.facts))
    except (BuildError, NeedsFixedSizes) as error:
        raise _refusal(engine, error) from error
    return Written(plan.blob, partial(_load_plan, engine, replace(plan, blob=b"")), sizes)


def _load_plan(engine: SegmentedEngine, plan: Plan, path: Path) -> Callable[..., Sequence[Tensor]]:
    opened: Any = engine.open(replace(plan, blob=path.read_bytes()))

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        sizes = sizes_of([spec.shape for spec in plan.inputs.values()], tensors)
        return opened(list(tensors), sizes)

    return run
