"""Inductor's caches and AOTAutograd's partitioner. They are slow to import, so each function does that."""

import mmap
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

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


def share_vector_checks() -> None:
    """Inductor tries each instruction set in a new interpreter. Processes forked later share the answers.

    They must take turns, as a fork server's workers do.
    """
    with suppress(ImportError, AttributeError):  # it only saves time
        from torch._inductor import config
        from torch._inductor.cpu_vec_isa import VecISA

        check, shared = VecISA.check_build, mmap.mmap(-1, 1 << 16)
        shared.write(pickle.dumps(set()))

        def remembered(isa: Any, code: str) -> bool:
            passed, key = pickle.loads(shared), (type(isa).__name__, hash(code), str(config.cpp.cxx))
            if key not in passed and check(isa, code):
                passed.add(key)
                shared.seek(0)
                shared.write(pickle.dumps(passed))
            return key in passed

        VecISA.check_build = remembered  # type: ignore[method-assign,assignment]


def compiler_threads() -> set[int | None]:
    """The idents of the pool in which Inductor calls its compilers, which outlives every build."""
    module = sys.modules.get("torch._inductor.async_compile")
    pool = module and module.AsyncCompile.pool
    return {thread.ident for thread in pool()._threads} if pool and pool.cache_info().currsize else set()
