"""Where the translation builds, and then fails or gives other values than eager.

Found by running PyTorch's OpInfo samples on onnxscript 0.7 and ONNX Runtime 1.32. An op named here is
decomposed, or else stays in PyTorch.
"""

import torch
from torch.fx import Node

from gradgauge.engines.ops import aten_ops
from gradgauge.engines.segmented.nodes import argument, is_item

aten = torch.ops.aten

_SCATTERS = aten_ops("scatter", "scatter_add", "scatter_reduce")
_PADS = aten_ops(
    "replication_pad1d",
    "replication_pad2d",
    "replication_pad3d",
    "reflection_pad1d",
    "reflection_pad2d",
)


def known_fault(node: Node) -> str | None:
    op = getattr(node.target, "overloadpacket", None)
    extras = [user.meta["val"] for user in node.users if is_item(user) and user.args[1] != 0]
    if any(extra is not None and extra.is_floating_point() for extra in extras):
        return "the converter leaves out the statistics that the backward needs"
    if op in aten_ops("_embedding_bag", "_embedding_bag_forward_only"):
        return "the converter gives other values than PyTorch"
    if op in (aten.avg_pool2d, aten.avg_pool3d) and argument(node, "divisor_override"):
        return "the converter ignores the divisor"
    if op is aten.scatter_reduce and argument(node, "reduce") == "mean":
        return "the converter sums in place of the mean"
    if op in _SCATTERS and not all(read.meta["val"].dim() for read in node.all_input_nodes):
        return "no kernel for tensors without dimensions"
    if op in aten_ops("index_put", "_unsafe_index_put") and argument(node, "accumulate"):
        return "the kernel loses updates when it has several threads"
    if op is aten.index_add:
        plain = (
            argument(node, "dim"),
            argument(node, "alpha"),
            argument(node, "index").meta["val"].dim(),
        ) == (0, 1, 1)
        return None if plain and node.meta["val"].dim() else "the converter refuses these arguments"
    if op in _PADS and min(argument(node, "padding")) < 0:
        return "no kernel for negative padding"
    if op is aten.convolution and max(argument(node, "output_padding")) >= min(argument(node, "stride")):
        return "no kernel for this output padding"
    return None
