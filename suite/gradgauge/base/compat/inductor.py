"""Inductor's caches and AOTAutograd's partitioner. They are slow to import, so each function does that."""

import functools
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

from gradgauge.base.compat.names import private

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


def share_compiler_checks() -> None:
    """Processes that are forked later share what Inductor learns of the C++ compiler, which takes seconds.

    They must take turns, as a fork server's workers do.
    """
    shared = mmap.mmap(-1, 1 << 20)
    shared.write(pickle.dumps({}))

    def remembered(function: Any, key: Callable[..., Any], holds: Callable[[Any], object]) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            known, asked = pickle.loads(shared), (function.__name__, hash(key(*args, **kwargs)))
            if not holds(known.get(asked)):
                answer = function(*args, **kwargs)
                known = {**pickle.loads(shared), asked: answer}
                shared.seek(0)
                shared.write(pickle.dumps(known))
            return known[asked]

        return functools.wraps(function)(call)

    with suppress(ImportError, AttributeError):  # it only saves time
        from torch._inductor import codecache, config, cpu_vec_isa

        # Each instruction set is tried in a new interpreter.
        kind: Any = cpu_vec_isa.VecISA
        kind.check_build = remembered(
            kind.check_build, lambda isa, code: (type(isa).__name__, code, str(config.cpp.cxx)), bool
        )
        # The kernels' header is preprocessed and hashed, to find its precompiled form.
        codecache._precompile_header = remembered(
            codecache._precompile_header,
            lambda header, command, **_: (header, command, codecache._HEADER_DIR),
            lambda path: path and Path(f"{path}.gch").exists(),
        )


def hash_torch_once() -> None:
    """Inductor hashes its own source for the keys of its caches."""
    with suppress(ImportError, AttributeError):
        inductor_codecache().torch_key()


def compiler_threads() -> set[int | None]:
    """The idents of the pool in which Inductor calls its compilers, which outlives every build."""
    module = sys.modules.get("torch._inductor.async_compile")
    pool = module and module.AsyncCompile.pool
    return {thread.ident for thread in pool()._threads} if pool and pool.cache_info().currsize else set()
