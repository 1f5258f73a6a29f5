"""ONNX Runtime's sessions, reading and writing torch's memory directly."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnxscript import ir
from torch import Tensor
from torch.fx import GraphModule

from gradgauge.base.compat import leaves
from gradgauge.engines.segmented import Plan, TensorSpec
from gradgauge.engines.segmented.nodes import is_size
from gradgauge.engines.symbols import Size, Sizes, at, frozen

_LEVELS = {
    "none": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
# ONNX's name for each element type.
_ELEMENTS = {
    torch.float64: "double",
    torch.float32: "float",
    **{
        getattr(torch, name): name
        for name in ("float16", "bfloat16", "bool", "uint8", "int8", "int16", "int32", "int64")
    },
}
_DTYPES = {f"tensor({name})": dtype for dtype, name in _ELEMENTS.items()}
_FATAL_ONLY = 4
_FIXED: Sizes = {}


def _start(model: bytes, settings: Mapping[str, Any]) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings["threads"]
    options.graph_optimization_level = _LEVELS[settings.get("optimization", "all").lower()]
    # Errors arrive as exceptions.
    options.log_severity_level = _FATAL_ONLY
    # Idle workers would otherwise spin on the cores that PyTorch needs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # A translation that gives other sizes than the graph fails now, and not when it runs.
    options.add_session_config_entry("session.strict_shape_type_inference", "1")
    # That pass breaks some backward graphs, a plain MLP's among them.
    return onnxruntime.InferenceSession(
        model, options, providers=["CPUExecutionProvider"], disabled_optimizers=["EliminateIdentity"]
    )


def planned(
    model: ir.Model, segment: GraphModule, settings: Mapping[str, Any], *, thorough: bool = False
) -> Plan:
    """Serialise a segment's model, and prove that ONNX Runtime has a kernel for each of its nodes.

    A thorough check also folds constants, which shows the sizes that depend on them.
    """
    blob = ir.to_proto(model).SerializeToString()
    session = _start(blob, {"threads": 1, "optimization": "basic" if thorough else "none"})
    formulas = {node.name: frozen(node.meta["val"]) for node in segment.graph.nodes if is_size(node)}
    # The model knows a symbolic size only by its name.
    values = (value for node in segment.graph.nodes for value in leaves(node.meta.get("val")))
    named = {str(size): frozen(size) for value in values for size in getattr(value, "shape", ())}

    def specs(ends: Sequence[Any]) -> dict[str, TensorSpec]:
        return {
            end.name: TensorSpec(tuple(named.get(size, size) for size in end.shape), _DTYPES[end.type])
            for end in ends
            if end.name not in formulas
        }

    return Plan(blob, specs(session.get_inputs()), specs(session.get_outputs()), dict(settings), formulas)


class _End:
    """An input or output. An address that is the same as in the last call, as a weight's is, stays bound."""

    def __init__(self, bind: Callable[..., None], name: str, formula: TensorSpec) -> None:
        self._bind = partial(
            bind, name, "cpu", 0, getattr(onnx.TensorProto, _ELEMENTS[formula.dtype].upper())
        )
        self._formula = self.spec = formula
        self._varies = any(isinstance(size, Size) for size in formula.shape)
        self.address: int | None = None

    def fit(self, sizes: Sizes) -> None:
        if self._varies and (spec := self._formula.at(sizes)) != self.spec:
            self.spec, self.address = spec, None

    def bind(self, address: int) -> None:
        self._bind(self.spec.shape, address)
        self.address = address


class Session:
    """Runs a plan."""

    def __init__(self, plan: Plan) -> None:
        self._session = _start(plan.blob, plan.settings)
        self._binding = self._session.io_binding()
        self._inputs = [_End(self._binding.bind_input, *named) for named in plan.inputs.items()]
        self._outputs = [_End(self._binding.bind_output, *named) for named in plan.outputs.items()]
        self._ends = self._inputs + self._outputs
        self._formulas = plan.formulas
        self._sizes: Sizes | None = None
        self._lock = threading.Lock()

    def __call__(self, inputs: list[Tensor], sizes: Sizes = _FIXED) -> list[Tensor]:
        with self._lock:
            if sizes != self._sizes:
                self._fit(sizes)
            given = [_readable(tensor, end.spec) for tensor, end in zip(inputs, self._inputs, strict=True)]
            outputs = [
                torch.empty(end.spec.shape, dtype=end.spec.dtype, device="cpu") for end in self._outputs
            ]
            for end, address in zip(self._ends, map(Tensor.data_ptr, given + outputs), strict=True):
                if address != end.address:
                    end.bind(address)
            self._session.run_with_iobinding(self._binding)
        return outputs

    def _fit(self, sizes: Sizes) -> None:
        for end in self._ends:
            end.fit(sizes)
        # Kept, because the binding reads their memory.
        self._numbers = {name: np.array(at(sizes, size)) for name, size in self._formulas.items()}
        for name, number in self._numbers.items():
            self._binding.bind_cpu_input(name, number)
        self._sizes = sizes


def _readable(tensor: Tensor, spec: TensorSpec) -> Tensor:
    """ONNX Runtime reads plain memory, so anything else would be silently wrong, or crash."""
    if tensor.shape != spec.shape or tensor.dtype is not spec.dtype or not tensor.is_cpu:
        given = TensorSpec(tuple(tensor.shape), tensor.dtype)
        raise ValueError(f"This engine was built for {spec} on the CPU, and got {given} on {tensor.device}.")
    if tensor.is_neg() or not tensor.data_ptr():
        # Autograd's lazy negation and its all-zero tensors.
        tensor = tensor.clone()
    return tensor.contiguous()
