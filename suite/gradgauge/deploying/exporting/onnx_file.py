"""An ONNX model that checks the sizes of its inputs. Import this file only inside `engine.library()`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import sympy
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxscript import ir
from torch import Tensor, fx

from gradgauge.deploying.exporting.graph import SIZES_KEY, ExportedGraph, Written
from gradgauge.deploying.exporting.sizes import ServedSizes, computed
from gradgauge.engines.onnxruntime.translation import translate


def write(graphs: Sequence[fx.GraphModule], exported: ExportedGraph, metadata: Mapping[str, str]) -> Written:
    """A second graph is the unrewritten one."""
    model, *unrewritten = (_model(graph, exported.input_names) for graph in graphs)
    for other in unrewritten:
        _unless_finite(model.graph, other.graph)
    return _checking(model, metadata, exported.served_sizes())


def _model(graph: fx.GraphModule, input_names: Sequence[str]) -> onnx.ModelProto:
    model = translate(graph, threaded=True)  # ONNX Runtime takes every core unless it is told otherwise
    ends = {*input_names, *(f"output_{place}" for place in range(len(model.graph.outputs)))}
    for value in (*model.graph.initializers.values(), *(y for node in model.graph for y in node.outputs)):
        if value.name in ends:  # an argument may be called `mul` or `weight_0`
            value.name = f"inner/{value.name}"
    for value, name in zip(model.graph.inputs, input_names, strict=True):
        value.name = name
    return ir.to_proto(model)


def _unless_finite(graph: onnx.GraphProto, unrewritten: onnx.GraphProto) -> None:
    otherwise = onnx.compose.add_prefix_graph(unrewritten, "unrewritten/", rename_inputs=False)
    del otherwise.input[:]  # a branch reads them from the graph around it
    is_finite, ends = graph.output.pop().name, [end.name for end in graph.output]
    copies = [helper.make_node("Identity", [end], [f"finite/{end}"]) for end in ends]
    outputs = [helper.make_value_info(f"finite/{end.name}", end.type) for end in graph.output]
    branches = {"then_branch": helper.make_graph(copies, "finite", [], outputs), "else_branch": otherwise}
    for end in graph.output:
        end.name = f"chosen/{end.name}"
    graph.node.append(helper.make_node("If", [is_finite], [end.name for end in graph.output], **branches))


def _checking(unchecked: onnx.ModelProto, metadata: Mapping[str, str], sizes: ServedSizes) -> Written:
    model = onnx.ModelProto()
    model.CopyFrom(unchecked)
    helper.set_model_props(model, {SIZES_KEY: str(sizes), **metadata})
    graph, nodes = model.graph, _Nodes()
    shapes = [nodes.add("Shape", end.name) for end in graph.output]
    # Of a node's operands, ONNX Runtime starts with the one made last. So the check precedes any other error.
    zero = _zero_or_error(nodes, [end.name for end in graph.input], sizes)
    for place, end in enumerate(graph.output):  # a node that no output needs would be dropped
        nodes.add("Reshape", end.name, nodes.add("Add", shapes[place], zero), allowzero=1)
        end.name = nodes.made[-1].output[0] = f"output_{place}"
    graph.node.extend(nodes.made)
    return Written(model.SerializeToString(), _load, sizes, partial(_checking, unchecked, metadata))


class _Nodes:
    def __init__(self) -> None:
        self.made: list[onnx.NodeProto] = []

    def add(self, op: str, *operands: str, **attributes: Any) -> str:
        self.made.append(helper.make_node(op, operands, [result := f"sizes/{len(self.made)}"], **attributes))
        return result

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))


def _zero_or_error(nodes: _Nodes, inputs: Sequence[str], sizes: ServedSizes) -> str:
    """ONNX has no assertion. A reshape of one element to two fails in any runtime, which names the node."""

    def leaf(part: sympy.Symbol | float) -> str:
        if isinstance(part, float):
            return nodes.constant([part], np.float64)
        place, dim = sizes.dimensions[part]
        return nodes.add(
            "Cast", nodes.add("Shape", inputs[place], start=dim, end=dim + 1), to=TensorProto.DOUBLE
        )

    zero, one, two = (nodes.constant([number]) for number in range(3))
    for fact in sizes.facts:
        length = nodes.add("Where", computed(fact, leaf, nodes.add), one, two)
        zero = nodes.add("Reshape", zero, length, name=f"This file needs {sizes.spelt(fact)}")
    return zero


def _load(path: Path) -> Callable[..., Sequence[Tensor]]:
    """With ONNX Runtime's defaults, as the file's user will."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*tensors: Tensor) -> list[Tensor]:
        named = {
            end.name: x.detach().cpu().numpy() for end, x in zip(session.get_inputs(), tensors, strict=True)
        }
        device = tensors[0].device if tensors else None
        return [torch.as_tensor(array, device=device) for array in session.run(None, named)]

    return run
