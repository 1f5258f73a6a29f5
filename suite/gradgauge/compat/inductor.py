"""Inductor's caches and AOTAutograd's partitioner. They are slow to import, so each function does that."""

import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from gradgauge.compat.names import private

_functorch_config = private("torch._functorch.config")


def min_cut(joint: GraphModule, forward_outputs: int, costly: Callable[[Any], bool]) -> list[str]:
    """The nodes that AOTAutograd's partitioner would save. It recomputes no `costly` node.

    Tangents' names start with `tangents`.
    """
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    for node in filter(costly, joint.graph.nodes):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    # These bans spare a GPU's fusions. On a CPU they only save more tensors, which costs more than it spares.
    on_gpu = any(
        node.meta["val"].is_cuda for node in joint.graph.nodes if isinstance(node.meta.get("val"), Tensor)
    )
    bans = {
        f"ban_recompute_{ban}": on_gpu
        for ban in ("used_far_apart", "long_fusible_chains", "materialized_backward")
    }
    with _functorch_config.patch({"cse": False, **bans}):
        forward, _ = min_cut_rematerialization_partition(joint, (), num_fwd_outputs=forward_outputs)
    (output,) = forward.graph.find_nodes(op="output")
    return [node.name for node in output.args[0][forward_outputs:]]


def compiler_cache() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def inductor_codecache() -> Any:
    """It also imports the lowerings, which Inductor's decompositions use without importing them."""
    import torch._inductor.lowering  # noqa: F401
    from torch._inductor import codecache

    return codecache


def cold_graph_caches() -> AbstractContextManager[object]:
    """Hide the graphs that other runs left on disk. Built kernels are found by their source, and stay."""
    return torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex)  # type: ignore[attr-defined]
