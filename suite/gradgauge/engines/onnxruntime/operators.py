"""Translations that replace the exporter's."""

from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto
from onnxscript import opset18

aten = torch.ops.aten
# While translating, it takes plain lists where its annotations ask for tensors.
op: Any = opset18


def _add_rows(self: Any, dim: int, index: Any, source: Any, alpha: float = 1) -> Any:
    rows = op.Unsqueeze(op.Cast(index, to=TensorProto.INT64), [1])
    return op.ScatterND(self, rows, source, reduction="add")


def _add_elements(self: Any, dim: int, index: Any, source: Any, alpha: float = 1) -> Any:
    rows = op.Reshape(index, [-1] + [1] * (len(source.shape) - 1))
    return op.ScatterElements(self, op.Expand(rows, op.Shape(source)), source, axis=0, reduction="add")


def operators(threaded: bool) -> dict[Any, Callable[..., Any]]:
    """ScatterND is the faster, but its threads overwrite each other's sums where rows repeat."""
    return {aten.index_add.default: _add_elements if threaded else _add_rows}


def races(node: Any) -> bool:
    return node.op_type == "ScatterND" and node.attributes.get_string("reduction", "none") != "none"
