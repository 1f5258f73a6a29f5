"""An ATen graph as an ONNX model, by the translator inside `torch.onnx.export`.

The public entry point exports and decomposes the graph anew, which takes seconds even for one op.
This file holds the exporter's private names. Tried on torch 2.8, 2.11, 2.13 and 2.14, with onnxscript 0.7.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from onnxscript import ir, optimizer
from torch.fx import Graph, GraphModule, Node
from torch.onnx._internal.exporter import _core, _ir_passes, _registration

from gradgauge.base.compat import enable_python_dispatcher
from gradgauge.engines.onnxruntime.broadcasts import lengthen_stretches
from gradgauge.engines.onnxruntime.operators import operators, races
from gradgauge.engines.segmented import BuildError
from gradgauge.engines.segmented.nodes import constant, is_op, is_size, results
from gradgauge.errors import UsageError, summarise

_IR_VERSION = 10
_LARGEST_MODEL = 2**31 - 2**24


@contextmanager
def _silenced(logger: logging.Logger) -> Iterator[None]:
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


@cache
def _registry(threaded: bool) -> Any:
    with _silenced(_registration.logger):  # it warns of each op of torchvision, where that is not installed
        registry = _registration.ONNXRegistry.from_torchlib()
    for op, function in operators(threaded).items():
        registry.register_op(op, function)
    return registry


def translates(op: Any) -> bool:
    return bool(_registry(False).is_registered(op))


def translate(segment: GraphModule, *, threaded: bool = False) -> ir.Model:
    graph, constants = _lifted(segment)
    with enable_python_dispatcher():  # torch 2.8 views symbolic sizes only in Python
        lengthen_stretches(graph)
    if sum(tensor.numel() * tensor.element_size() for tensor in constants.values()) > _LARGEST_MODEL:
        raise UsageError(
            "An ONNX model holds at most 2 GB of weights. Use the joint route, which passes them in."
        )
    model = ir.Model(ir.Graph([], [], nodes=[], name="segment"), ir_version=_IR_VERSION)
    try:
        with _silenced(logging.getLogger("onnx_ir._convenience")):  # it warns of each empty list of sizes
            values: dict[str, Any] = _core._translate_fx_graph(
                graph,
                model,
                graph_like=model.graph,
                owned_graphs={},
                lower="at_conversion",
                registry=_registry(threaded),
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise BuildError(summarise(cause)) from error
    for name, tensor in constants.items():
        model.graph.inputs.remove(values[name])
        values[name].const_value = _core.TorchTensor(tensor.detach().cpu().contiguous(), name=name)
        model.graph.register_initializer(values[name])
    _ir_passes.add_opset_imports(model)
    optimizer.remove_unused_nodes(model)
    if threaded and any(map(races, model.graph)):
        raise BuildError("its ScatterND loses updates when it has several threads")
    for node in model.graph:
        node.metadata_props.clear()
    return model


def _described(node: Node) -> dict[str, Any]:
    value = node.meta["val"]
    if isinstance(value, torch.SymFloat):  # the translator would make it a float32
        value = torch.empty((), dtype=torch.float64, device="meta")
    # The translator warns of each node that has no module stack, and of each tuple.
    return {"val": list(value) if isinstance(value, tuple) else value, "nn_module_stack": {}}


def _lifted(segment: GraphModule) -> tuple[Graph, dict[str, torch.Tensor]]:
    """A copy whose constants are inputs, and whose every output is a value of its own."""
    graph = Graph()
    made: dict[Node, Node] = {}
    constants = {}
    for node in segment.graph.nodes:
        if is_size(node) and not is_op(node):
            made[node] = graph.placeholder(node.name)
        elif node.op == "get_attr":
            made[node] = graph.placeholder(node.name)
            constants[made[node].name] = constant(segment, node)
        elif node.op != "output":
            made[node] = graph.node_copy(node, made.__getitem__)
        if node in made:
            made[node].meta = _described(node)
    outputs = [graph.call_function(torch.ops.aten.clone.default, (made[node],)) for node in results(segment)]
    for output, node in zip(outputs, results(segment), strict=True):
        output.meta = _described(node)
    graph.output(tuple(outputs))
    return graph, constants
