"""Inductor's code generator, without Dynamo or AOTAutograd.

It uses private names of Inductor's. Tried on torch 2.8, 2.11, 2.13 and 2.16.
"""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gradgauge.base.compat import enable_python_dispatcher
from gradgauge.base.util.devices import matmul_precision
from gradgauge.base.util.machine import missing_cpp_compiler
from gradgauge.engines.alignment import aligned
from gradgauge.engines.base import Built, Decompositions, Engine
from gradgauge.engines.inductor_folders import private_caches
from gradgauge.engines.inductor_kernels import kernels_together
from gradgauge.engines.inductor_strides import quick_strides
from gradgauge.engines.matrix_library import choose_libraries
from gradgauge.engines.stitching import stitch
from gradgauge.errors import UsageError

aten = torch.ops.aten
_GPU_ALIGNMENT = 16
_THIN = 4
_SETTINGS = {
    # Eager's random numbers, so that a model with dropout can be checked against eager.
    "fallback_random": True,
    # The caller keeps built graphs, under a key that is cheaper to compute.
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    # The patterns are written for inference: they put a bias back into its product, and take seconds to load.
    "pattern_matcher": False,
    # One strided read, as of a thin weight, would otherwise leave a whole loop of tanh unvectorised.
    "cpp.enable_tiling_heuristics": False,
}


class InductorEngine(Engine):
    """Takes any of `torch._inductor.config`'s settings as options.

    With `times_products`, each large matrix product on a CPU goes to the library that is faster for it.
    """

    name = "inductor"
    symbolic = True
    fuses = True

    def __init__(self, times_products: bool = True, **settings: Any) -> None:
        self.times_products = times_products
        if settings:
            from torch._inductor import config

            if unknown := sorted(set(settings) - set(config.get_config_copy())):
                raise TypeError(f"Inductor has no setting {unknown[0]!r}")
        if settings.get("triton.cudagraphs"):
            raise UsageError(
                "gradgauge.compile makes no CUDA graphs of its own. "
                "Leave triton.cudagraphs out, and capture the warm call with torch.cuda.graph."
            )
        self.settings = {**_SETTINGS, **settings}

    def build_settings(self) -> dict[str, Any]:
        """A sum has one accumulator for each thread of the build. Left open, a run may start more threads."""
        from torch._inductor import config

        threads = config.cpp.threads if config.cpp.threads > 0 else torch.get_num_threads()
        return {"cpp.threads": threads, **self.settings}

    def unavailable(self, device: torch.device) -> str | None:
        return missing_cpp_compiler() if device.type == "cpu" else None

    def identity(self) -> str:
        from torch._inductor import config

        machine: list[Any] = [
            torch.backends.cpu.get_cpu_capability(),
            torch.get_num_threads(),
            self.times_products,
        ]
        if torch.cuda.is_initialized():
            machine += [torch.cuda.get_device_name(), matmul_precision()]
        settings = {**config.save_config_portable(), **self.settings}
        return f"inductor{machine}{sorted(settings.items())}{torch.are_deterministic_algorithms_enabled()}"

    def decompositions(self) -> Decompositions:
        from torch._inductor.decomposition import decompositions

        products = (aten.mm.default, aten.bmm.default)
        return {
            **decompositions,
            **{op: partial(_thin_product, decompositions.get(op)) for op in products},
            aten.addmm.default: partial(_product_then_bias, decompositions.get(aten.addmm.default)),
        }

    def build(self, graph: GraphModule, inputs: Sequence[Any]) -> Built:
        from torch._guards import TracingContext, detect_fake_mode, tracing
        from torch._inductor import config
        from torch._inductor.compile_fx import _recursive_joint_graph_passes, compile_fx_inner
        from torch._inductor.virtualized import V

        fakes = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        mode = detect_fake_mode([node.meta.get("val") for node in graph.graph.nodes])
        if mode is None:  # it has no tensor, as when a function returns its argument
            return Built(lambda inputs: graph(*inputs))
        with (
            config.patch(self.build_settings()),
            private_caches(),
            kernels_together(),
            quick_strides(),
            tracing(TracingContext(mode)),
            V.set_fake_mode(mode),
            mode,
            # As in `compile_fx`. Without it, some meta kernels of torch 2.8 crash on a symbolic size.
            enable_python_dispatcher(),
        ):
            graph = _decomposed(graph, fakes)
            stitch(graph.graph)
            graph = _recursive_joint_graph_passes(graph) or graph
            if self.times_products:
                choose_libraries(graph.graph)
                graph.recompile()
            (output,) = graph.graph.find_nodes(op="output")
            output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))
            compiled: Any = compile_fx_inner(graph, fakes, is_inference=True)
        if not hasattr(compiled, "source_code"):  # it has no op, like the backward of `x + constant`
            return Built(compiled)
        on_gpu = any(isinstance(value, Tensor) and value.device.type != "cpu" for value in inputs)
        saved = (compiled.source_code, compiled.constants or {}, on_gpu)
        return Built(compiled.current_callable, dump=lambda: pickle.dumps(saved))

    def load(self, dumped: bytes) -> Built:
        from torch._inductor import config
        from torch._inductor.codecache import PyCodeCache

        source, constants, on_gpu = pickle.loads(dumped)
        with config.patch(self.settings), private_caches(), kernels_together():
            key, path = PyCodeCache.write(source)
            call = PyCodeCache.load_by_key_path(key, path, attrs=constants).call
        return Built(_aligning(call) if on_gpu else call, dump=lambda: dumped)


def _decomposed(graph: GraphModule, fakes: Sequence[Any]) -> GraphModule:
    """A graph that another release traced may hold an op that this Inductor takes only decomposed."""
    from torch._inductor.decomposition import decompositions
    from torch._inductor.lowering import lowerings

    if not any(node.target in decompositions and node.target not in lowerings for node in graph.graph.nodes):
        return graph
    return make_fx(graph, decompositions, tracing_mode="symbolic")(*fakes)


def _is_cpu_float(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu" and tensor.dtype in (torch.float32, torch.float64)


def _thin_product(otherwise: Callable[..., Any] | None, left: Tensor, right: Tensor) -> Any:
    """Derivatives are full of outer and matrix-vector products. As loops they fuse; in BLAS they do not."""
    rows, inner, columns = left.shape[-2], left.shape[-1], right.shape[-1]
    if _is_cpu_float(left):
        if statically_known_true(inner == 1):
            return left * right
        if any(map(statically_known_true, (inner <= _THIN, rows == 1, columns == 1))):
            return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)
    return otherwise(left, right) if otherwise else NotImplemented


def _product_then_bias(
    otherwise: Callable[..., Any] | None, bias: Tensor, *matrices: Tensor, **scales: Any
) -> Any:
    """The bias then joins the loop of the activation that follows."""
    if _is_cpu_float(bias) and not scales:
        return torch.mm(*matrices) + bias
    return otherwise(bias, *matrices, **scales) if otherwise else NotImplemented


def _aligning(call: Callable[[list[Any]], Sequence[Any]]) -> Callable[[list[Any]], Sequence[Any]]:
    """GPU kernels assume aligned inputs; a fresh build comes with a like wrapper of Inductor's."""

    def run(inputs: list[Any]) -> Sequence[Any]:
        inputs[:] = [aligned(x, _GPU_ALIGNMENT) if isinstance(x, Tensor) else x for x in inputs]
        return call(inputs)

    return run
