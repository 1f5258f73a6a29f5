"""The whole graph as one ONNX model or one TensorRT engine."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from gradgauge import compat
from gradgauge.engines.segmented import BuildError, SegmentedEngine
from gradgauge.engines.segmented.nodes import is_op, is_size, op_name, placeholders
from gradgauge.engines.segmented.plan import NeedsFixedSizes, Plan
from gradgauge.engines.symbols import Size, frozen
from gradgauge.errors import UsageError
from gradgauge.exporting.graph import ExportedGraph, Written, sizes_of

_SIZE = torch.ops.aten.sym_size.int


def _whole(exported: ExportedGraph, engine: SegmentedEngine) -> tuple[fx.GraphModule, dict[str, Any]]:
    """The lowered graph, which takes only the tensors, and the settings that follow from it."""
    graph = engine.lower(exported.lowered.graph)
    for node in filter(is_op, graph.graph.nodes):
        if why := engine.refusal(node):
            raise BuildError(f"{op_name(node)}: {why}")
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
            node.replace_all_uses_with(compat.compute(frozen(node.meta["val"]).expr, symbols).node)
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
            from onnxscript import ir

            from gradgauge.engines.onnxruntime.translation import translate

            graph, _ = _whole(exported, engine)
            _compute_sizes(graph.graph)
            model = translate(graph)
    except BuildError as error:
        raise _refusal(engine, error) from error
    model.metadata_props.update(metadata)
    for value, name in zip(model.graph.inputs, exported.input_names, strict=True):
        value.name = name
    for place, value in enumerate(model.graph.outputs):
        value.name = f"output_{place}"
    return Written(ir.to_proto(model).SerializeToString(), _load_onnx)


def _load_onnx(path: Path) -> Callable[..., Sequence[Tensor]]:
    """With ONNX Runtime's defaults, as the file's user will."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*tensors: Tensor) -> list[Tensor]:
        named = {
            end.name: x.detach().cpu().numpy() for end, x in zip(session.get_inputs(), tensors, strict=True)
        }
        return [torch.as_tensor(array, device=tensors[0].device) for array in session.run(None, named)]

    return run


def write_plan(exported: ExportedGraph, engine: SegmentedEngine, metadata: Mapping[str, str]) -> Written:
    """A plan has no place for metadata but its name."""
    try:
        with engine.library():
            graph, settings = _whole(exported, engine)
            plan = engine.plan(graph, **settings, name=json.dumps(metadata))
    except (BuildError, NeedsFixedSizes) as error:
        raise _refusal(engine, error) from error
    return Written(plan.blob, partial(_load_plan, engine, replace(plan, blob=b"")))


def _load_plan(engine: SegmentedEngine, plan: Plan, path: Path) -> Callable[..., Sequence[Tensor]]:
    opened: Any = engine.open(replace(plan, blob=path.read_bytes()))

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        sizes = sizes_of([spec.shape for spec in plan.inputs.values()], tensors)
        return opened(list(tensors), sizes)

    return run
