"""The engine. It imports Torch-TensorRT only when used, so that it can say that the extra is missing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from gradgauge.engines.base import Built
from gradgauge.engines.segmented import Plan, SegmentedEngine, blocks
from gradgauge.engines.segmented.blocks import Block
from gradgauge.engines.segmented.chain import Run
from gradgauge.engines.segmented.engine import FORCED, NO_CONVERTER
from gradgauge.engines.segmented.lowering import Rule
from gradgauge.engines.segmented.nodes import dtypes_around, find_ops, is_op, op_name, results
from gradgauge.engines.tensorrt import stand_ins
from gradgauge.engines.tensorrt.faults import FAULTY_DECOMPOSITIONS, known_fault
from gradgauge.errors import UsageError


def internals() -> Any:
    """`library.py`, which can be imported only inside `TensorRTEngine.library()`."""
    return import_module("gradgauge.engines.tensorrt.library")


@cache
def _versions() -> list[tuple[str, str]]:
    return sorted((one.name, one.version) for one in distributions() if "tensorrt" in (one.name or ""))


def _on_gpu_of(inputs: Sequence[Any]) -> AbstractContextManager[object]:
    """Torch-TensorRT builds for the current GPU and loads onto it, wherever the tensors are."""
    gpus = [value.device for value in inputs if isinstance(value, Tensor) and value.is_cuda]
    return torch.cuda.device(gpus[0]) if gpus else nullcontext()


class TensorRTEngine(SegmentedEngine):
    """Settings are those of `torch_tensorrt.dynamo.CompilationSettings`.

    Args:
        tf32: Let matrix products round to TF32, which keeps about three digits of a gradient.
    """

    name = "tensorrt"

    def __init__(self, *, tf32: bool = False, **options: Any) -> None:
        if "use_fast_partitioner" in options:
            options["partitioner"] = "fast" if options.pop("use_fast_partitioner") else "global"
        super().__init__(**{"disable_tf32": not tf32, **options})

    def missing_library(self) -> str | None:
        return stand_ins.missing()

    def unavailable(self, device: torch.device) -> str | None:
        if not torch.cuda.is_available():
            return (
                "TensorRT needs an NVIDIA GPU, and there is none here. "
                "`gradgauge partition --build` splits and builds without one."
            )
        if device.type != "cuda":
            return f"TensorRT runs on a CUDA device, not on {device.type}. Move the model to the GPU."
        return self.missing_library()

    def identity(self) -> str:
        card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
        return f"{super().identity()}{_versions()}{card}"

    @contextmanager
    def library(self) -> Iterator[None]:
        with stand_ins.torch_tensorrt(), internals().configured(self.compilation_settings()):
            yield

    def as_shipped(self, options: Mapping[str, Any]) -> SegmentedEngine:
        return ShippedTensorRT(**options)

    def own_decompositions(self) -> dict[Any, Rule]:
        rules = internals().decompositions(self.compilation_settings())
        return {op: rule for op, rule in rules.items() if op.overloadpacket not in FAULTY_DECOMPOSITIONS}

    def lower(self, graph: GraphModule) -> GraphModule:
        lowered = super().lower(graph)
        if any(dtype.is_complex for node in lowered.graph.nodes for dtype in dtypes_around(node)):
            # Its passes would turn complex inputs and outputs into pairs of reals.
            return lowered
        before = results(lowered)
        passed = {
            at: node for at, node in enumerate(before) if isinstance(node, Node) and node.op == "placeholder"
        }
        lowered = internals().after_decompositions(lowered, self.compilation_settings())
        # Its passes copy an input that is also an output, and leave the copy undescribed.
        output = next(iter(reversed(lowered.graph.nodes)))
        output.args = (tuple(passed.get(at, node) for at, node in enumerate(results(lowered))),)
        lowered.graph.eliminate_dead_code()
        for node in lowered.graph.nodes:
            if node.target is torch.ops.aten.clone.default and "val" not in node.meta:
                node.meta.update(node.all_input_nodes[0].meta)
        lowered.recompile()
        return lowered

    def lacks(self, node: Node) -> str | None:
        if not internals().has_converter(node.target):
            return NO_CONVERTER
        if fault := known_fault(node):
            return fault
        return None if internals().converts(node) else "the converter refuses these arguments"

    def blocks(self, graph: GraphModule, takes: Callable[[Node], bool]) -> tuple[Block, ...]:
        if not any(map(is_op, graph.graph.nodes)):
            return ()
        # As in Torch-TensorRT, the global partitioner takes over where the fast one gives up.
        if self.partitioner == "fast" and (
            runs := internals().fast_partition(graph, takes, self.min_block_size)
        ):
            return blocks.in_sequence(graph, runs)
        return blocks.around(graph, internals().global_partition(graph, takes, self.min_block_size))

    def convert(self, segment: GraphModule, settings: Mapping[str, Any]) -> Plan:
        return internals().build(segment, settings)

    def build(self, graph: GraphModule, inputs: Sequence[Any]) -> Built:
        floats = {value.dtype for value in inputs if isinstance(value, Tensor) and value.is_floating_point()}
        if floats == {torch.float64}:
            raise UsageError(
                "TensorRT has no float64, and would compute in float32 without saying so. "
                "Convert the model and its inputs with .float(), or choose another engine."
            )
        with _on_gpu_of(inputs):
            return super().build(graph, inputs)

    def open(self, plan: Plan) -> Run:
        if reason := self.unavailable(torch.device("cuda")):
            raise UsageError(reason)
        shapes = [spec.shape for spec in plan.outputs.values()]
        module: Any = None

        def run(inputs: list[Tensor]) -> list[Tensor]:
            nonlocal module
            if module is None:  # only now is the GPU known
                with _on_gpu_of(inputs), self.library():
                    module = internals().load(plan)
            made = module(*(tensor.resolve_neg().contiguous() for tensor in inputs))
            made = made if isinstance(made, list | tuple) else [made]
            return [tensor.reshape(shape) for tensor, shape in zip(made, shapes, strict=True)]

        return run

    def compilation_settings(self) -> Any:
        return internals().compilation_settings(
            {**self.settings, "torch_executed_ops": set(find_ops(self.torch_executed_ops))}
        )


class ShippedTensorRT(TensorRTEngine):
    """Torch-TensorRT with its own defaults, and without gradgauge's workarounds."""

    keeps_draws_in_order = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"tf32": True, "min_block_size": internals().DEFAULT_MIN_BLOCK_SIZE, **options})

    def stock_graph(self, program: ExportedProgram) -> GraphModule:
        return internals().decomposed(program, self.compilation_settings())

    def stock_lowered(self, graph: GraphModule) -> GraphModule:
        return internals().after_decompositions(graph, self.compilation_settings())

    def refusal(self, node: Node) -> str | None:
        if op_name(node) in self.torch_executed_ops:
            return FORCED
        if internals().converts(node):
            return None
        return (
            "the converter refuses these arguments"
            if internals().has_converter(node.target)
            else NO_CONVERTER
        )
