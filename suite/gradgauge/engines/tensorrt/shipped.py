"""Torch-TensorRT with its own defaults and judgement, and none of gradgauge's care."""

from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from gradgauge.engines.segmented.engine import FORCED, NO_CONVERTER
from gradgauge.engines.segmented.nodes import op_name
from gradgauge.engines.tensorrt.engine import TensorRTEngine, internals


class ShippedTensorRT(TensorRTEngine):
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
