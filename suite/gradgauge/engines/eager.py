"""PyTorch's own kernels, one op at a time: the joint mechanism with no compiler in the way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from gradgauge.engines.alignment import aligning_bias
from gradgauge.engines.base import Built, Engine


class EagerEngine(Engine):
    name = "eager"
    symbolic = True

    def build(self, graph: GraphModule, inputs: Sequence[Any]) -> Built:
        # A kernel may lay out its result otherwise than its fake promised, which `view` would refuse.
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
            node.target = torch.ops.aten.reshape.default
        for node in graph.graph.nodes:
            node.target = aligning_bias(node.target)
        # Private: it frees each input after its last use. torch 2.8 lacks it.
        boxed = getattr(torch.fx.graph, "_BoxedCodeGen", None)
        if boxed:
            graph.graph.set_codegen(boxed())
        graph.recompile()
        return Built(graph.forward if boxed else lambda inputs: graph.forward(*inputs))
