"""Where Torch-TensorRT 2.13 accepts an op and would give other values than eager, or none.

This is no list of supported ops: that is the converter registry's to say. An op named here is
decomposed, or else stays in PyTorch.
"""

import torch
from torch.fx import Node

from gradgauge.engines.ops import aten_ops
from gradgauge.engines.segmented.nodes import (
    argument,
    dtypes_around,
    is_item,
    is_size,
    is_sized,
    values_around,
)

aten = torch.ops.aten

FAULTY_DECOMPOSITIONS = aten_ops(
    "_log_softmax",  # log(softmax), which is -inf far from the maximum
    "scatter_add",  # one full-size tensor for each entry
    "scatter_reduce",  # the same, and its mean rounds down
    "instance_norm",  # drops the update of running statistics
    "empty_permuted",  # these two move to the GPU
    "empty_strided",
)

# Each default of `CompilationSettings` that departs from eager's values, but for TF32, which is an option.
FAITHFUL_SETTINGS = {
    "attn_bias_is_causal": False,  # the default replaces any mask by a causal one
    "use_fp32_acc": True,  # eager sums the products of float16 matrices in float32
}

_DTYPES = {torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int8, torch.bool}
_MOST_DIMENSIONS = 8
# Their converters give only the first result, or take only weights that are constants.
_NORMS = aten_ops(
    "native_layer_norm",
    "native_group_norm",
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_no_training",
)
_ATTENTION = aten_ops(
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)
# Other converters take a symbolic number for a plain one.
_READ_SIZES = aten_ops("reshape", "expand", "full", "arange", "scalar_tensor", "slice")
FIXED_SIZES_ONLY = "the converter needs fixed sizes"


def known_fault(node: Node) -> str | None:
    if lacking := dtypes_around(node) - _DTYPES:
        return f"TensorRT has no {min(map(str, lacking)).removeprefix('torch.')}"
    if any(is_sized(value) and value.dim() > _MOST_DIMENSIONS for value in values_around(node)):
        return f"TensorRT has at most {_MOST_DIMENSIONS} dimensions"
    op = getattr(node.target, "overloadpacket", None)
    extras = any(is_item(user) and user.args[1] != 0 for user in node.users)
    if extras and (op in _NORMS or op in _ATTENTION):
        return "the converter leaves out the statistics that the backward needs"
    if op in _ATTENTION and argument(node, "attn_bias") is not None:
        return "the converter has no rule for a row that is masked throughout, where eager gives zeros"
    if op in _NORMS and any(read.op != "get_attr" for read in node.all_input_nodes[1:]):
        return "the converter needs weights that are constants"
    if op is aten.softplus:
        return "the converter ignores the threshold"
    if op is aten.elu and (argument(node, "scale"), argument(node, "input_scale")) != (1, 1):
        return "the converter ignores the scales"
    if op in (aten.add, aten.sub) and len(node.args) > 2:
        return "the converter ignores alpha"
    if op is aten.convolution and node.meta["val"].dim() == 3 and argument(node, "weight").op != "get_attr":
        return "the converter needs weights that are constants"
    if op not in _READ_SIZES and any(map(is_size, node.all_input_nodes)):
        return FIXED_SIZES_ONLY
    return None
