"""`torch.compile` as users call it: graph breaks allowed, caches on.

The private names of Dynamo and Inductor that only the backends use are here.
"""

import copy
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any

import torch

from gradgauge.backends.base import Backend, Compiled, Evidence, lacking
from gradgauge.backends.recipe import Recipe, keywords
from gradgauge.base import compat
from gradgauge.base.objects import pytree
from gradgauge.base.objects.graph import nodes_under
from gradgauge.base.util.machine import missing_cpp_compiler
from gradgauge.case.cloning import is_ordinary

_InductorWrapper = compat.private("torch._TorchCompileInductorWrapper")
_Wrapper = compat.private("torch._TorchCompileWrapper")
_inductor_config = compat.private("torch._inductor.config")

# The probes visit more states than Dynamo's default of 8, beyond which it would quietly run eager.
_RECOMPILE_LIMIT = 64
_IF_WRAPPED = "It skips torch's own layers inside a wrapper such as DDP, so compile the wrapped module"
# Dynamo backends that each go one stage further.
_STAGES = {
    "eager": "trace (Dynamo)",
    "aot_eager": "AOTAutograd",
    "aot_eager_decomp_partition": "AOTAutograd (with Inductor's decompositions and partitioner)",
}
NO_GRAPH_CACHES = (
    "torch._inductor.config.fx_graph_cache = False",
    "torch._functorch.config.enable_autograd_cache = False",
)


def _switched_off(backend: str, subsystem: str) -> tuple[str, ...]:
    """By PyTorch's own compiler bisector, which is told that none of the subsystem's calls may run."""
    variables = {
        "TORCH_BISECT_BACKEND": backend,
        "TORCH_BISECT_SUBSYSTEM": subsystem,
        "TORCH_BISECT_MAX": "-1",
    }
    return (
        "import os",
        "from torch._inductor import compiler_bisector",
        f"os.environ.update({variables})",
        "compiler_bisector.get_env_val.cache_clear()",
        "compiler_bisector.CompilerBisector.bisection_enabled = True",
    )


# The bisector also bypasses the caches, so they are ruled out first.
_PARTS = {
    "aot_eager_decomp_partition": {
        "a decomposition": _switched_off("aot_eager_decomp_partition", "decomposition")
    },
    "inductor": {
        "a cache of Inductor's graphs": NO_GRAPH_CACHES,
        **{
            f"an Inductor pass ({passes})": _switched_off("inductor", passes)
            for passes in ("pre_grad_passes", "joint_graph_passes", "post_grad_passes")
        },
        "code generation (Inductor's lowering of an op)": _switched_off("inductor", "lowerings"),
    },
}


def forget_compiled_frames() -> None:
    """Dynamo keys its cache by code object, so one compiled copy would answer for the next."""
    torch.compiler.reset()


def patient_dynamo() -> AbstractContextManager[object]:
    return compat.dynamo_config.patch(recompile_limit=_RECOMPILE_LIMIT)


def refusal_to_retain(error: Exception) -> str | None:
    if "donated buffers" not in str(error):
        return None
    return "torch.compile refuses retain_graph and create_graph once it has donated buffers to the backward."


def _is_compiled(node: Any) -> bool:
    return node.name().startswith("CompiledFunction")


class Counted(Compiled):
    """A Dynamo backend that hands each graph to the real one, and counts the runs of what comes back."""

    def __init__(self, fn: Callable[..., Any], real: Any, own_blocks: bool, **options: Any) -> None:
        self._real = real
        self._watched = False
        self._graphs = self._forward = self._backward = 0
        self.__name__ = self.compiler_name = real.compiler_name
        compat.dynamo_counters.clear()

        def with_own_blocks(*args: Any, **kwargs: Any) -> Any:
            with torch.compiler.set_stance(force_backend=self):
                return fn(*args, **kwargs)

        super().__init__(with_own_blocks if own_blocks else torch.compile(fn, backend=self, **options))

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        try:
            run = self._real(graph, inputs)
        except compat.NotCached:
            return graph.forward
        self._graphs += 1

        def counted(*args: Any) -> Any:
            if not self._watched:
                return run(*args)
            before = {tensor.grad_fn for tensor in pytree.tensors(args)}
            results = run(*args)
            self._note(results, args, before)
            return results

        return counted

    def _note(self, results: Any, args: Any, before: set[Any]) -> None:
        self._forward += 1
        # Views and changed inputs are rebuilt by eager nodes on top of the compiled one.
        nodes = nodes_under(
            pytree.tensors((results, args)), lambda x: x not in before and not _is_compiled(x)
        )
        for node in [x for x in nodes if x not in before and _is_compiled(x)][:1]:
            self._watch_backward(node)

    def _watch_backward(self, node: Any) -> None:
        node.register_prehook(self._note_backward)

    def _note_backward(self, _: Any) -> None:
        self._backward += 1

    def reset(self) -> None:
        self._real.reset()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._watched = True
        try:
            yield
        finally:
            self._watched = False

    def evidence(self) -> Evidence:
        return Evidence(self._forward, self._backward, {"graphs": self._graphs}, self._fallback())

    def _fallback(self) -> str | None:
        counters = compat.dynamo_counters
        if self._forward:
            return None
        if reason := next(iter({**counters["graph_break"], **counters["unimplemented"]}), None):
            first_line = reason.strip().splitlines()[0].rstrip(".")
            return f"Dynamo fell back to eager at a graph break ({first_line}). {_IF_WRAPPED}"
        if counters["frames"]["total"]:
            return "Dynamo found no op to put into a graph"
        return f"Dynamo skipped every frame, as it does inside a torch.func transform. {_IF_WRAPPED}"


class _CountedOwn(Counted):
    """For a Dynamo backend of the user's, which may leave the backward to autograd."""

    def evidence(self) -> Evidence:
        found = super().evidence()
        return replace(found, backward=found.backward or None)


class _CountedAndCopied(Counted):
    """CUDA graphs overwrite their results and gradients on the next call, so a caller must copy them.

    Only judged calls do: a timed step keeps nothing.
    """

    def __init__(self, *given: Any, **options: Any) -> None:
        super().__init__(*given, **options)
        self._uncopied, self.fn = self.fn, self._call
        self._overwritten: set[int] = set()

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        self._overwritten.clear()
        result = self._uncopied(*args, **kwargs)
        return pytree.map_tensors(self._kept, result) if self._overwritten else result

    def _kept(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if _addresses(tensor) & self._overwritten else tensor

    def _note(self, results: Any, args: Any, before: set[Any]) -> None:
        super()._note(results, args, before)
        self._overwritten |= _addresses(results) - _addresses(args)

    def _watch_backward(self, node: Any) -> None:
        super()._watch_backward(node)
        node.register_hook(lambda gradients, _: pytree.map_tensors(torch.clone, gradients))


def _addresses(tree: Any) -> set[int]:
    plain = (
        tensor for tensor in pytree.tensors(tree) if is_ordinary(tensor) and not compat.is_transformed(tensor)
    )
    return {tensor.untyped_storage().data_ptr() for tensor in plain}


class TorchCompile(Backend):
    """`backend` is a name that Dynamo knows, or the import path of a function that compiles a graph."""

    traces_with_dynamo = True

    def __init__(
        self,
        backend: str,
        dynamic: bool | None = None,
        fullgraph: bool = False,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._backend, self._dynamic, self._fullgraph = backend, dynamic, fullgraph
        self._mode, self._options = mode, dict(options or {})
        self._own = pkgutil.resolve_name(backend) if "." in backend else None
        self._eager_draws = self._own_blocks = self._users_cache = False
        if not compat.turned_off("dynamo"):
            self._real()  # refuses an unknown mode or option now

    def _real(self) -> Any:
        if self._backend == "inductor":
            return _InductorWrapper(self._mode, self._options, self._dynamic)
        return _Wrapper(self._own or self._backend, self._mode, self._options, self._dynamic)

    def unavailable(self, device: torch.device) -> str | None:
        builds = self._backend == "inductor" and device.type == "cpu"
        return compat.turned_off("dynamo") or (missing_cpp_compiler() if builds else None)

    @contextmanager
    def switches(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(patient_dynamo())
            if self._eager_draws:
                stack.enter_context(_inductor_config.patch(fallback_random=True))
            if self._users_cache:
                stack.enter_context(compat.only_users_graphs())
            yield

    def compile(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Compiled:
        return self._counted(fn)

    def _counted(self, fn: Callable[..., Any]) -> Counted:
        forget_compiled_frames()
        real = self._real()
        captures = self._backend == "cudagraphs" or getattr(real, "config", {}).get("triton.cudagraphs")
        counted = _CountedOwn if self._own else _CountedAndCopied if captures else Counted
        return counted(fn, real, self._own_blocks, dynamic=self._dynamic, fullgraph=self._fullgraph)

    def recipe(self) -> Recipe:
        def through(backend: str, stage: str, **more: Any) -> Recipe:
            given = {"dynamic": self._dynamic, "fullgraph": self._fullgraph or None, **more}
            options = keywords(**{key: value for key, value in given.items() if value is not None})
            limit = f"torch._dynamo.config.recompile_limit = {_RECOMPILE_LIMIT}"
            own = self._own if backend == self._backend else None
            name = "function" if own else repr(backend)
            call = f"torch.compile(model, backend={name}{options})"
            call = f"with_own_blocks(model, {name})" if self._own_blocks else call
            whole = Recipe(stage, call, optional_setup=(limit,), function=own)
            parts = (replace(whole, stage=part, setup=off) for part, off in _PARTS.get(backend, {}).items())
            return replace(whole, without_each_part=tuple(parts))

        stage = _STAGES.get(self._backend, "code generation")
        earlier: Iterable[tuple[str, str]] = takewhile(
            lambda entry: entry[0] != self._backend, _STAGES.items()
        )
        if self._own:  # it need not go through AOTAutograd
            stage, earlier = f"the backend {self._backend}", islice(_STAGES.items(), 1)
        draws = ("from torch._inductor import config", "config.fallback_random = True") * self._eager_draws
        whole = through(self._backend, stage, mode=self._mode, options=self._options or None).after(*draws)
        return replace(whole, earlier=tuple(through(*entry) for entry in earlier))

    def with_eager_draws(self) -> Backend | None:
        if self._backend != "inductor" or self._eager_draws:
            return None
        variant = copy.copy(self)
        variant._eager_draws = True
        return variant

    def on_own_blocks(self) -> Backend | None:
        variant = copy.copy(self)
        variant._own_blocks = True
        return variant if self.traces_with_dynamo else None

    def from_users_cache(self) -> Backend | None:
        if not (self._backend == "inductor" and self.traces_with_dynamo and compat.has_cached_graphs()):
            return None
        variant = copy.copy(self)
        variant._users_cache = True
        return variant

    def excuse(self, error: Exception) -> str | None:
        return refusal_to_retain(error)


class TracedAutograd(TorchCompile):
    """Dynamo traces through `torch.autograd.grad`, where by default it breaks the graph."""

    def unavailable(self, device: torch.device) -> str | None:
        if not hasattr(compat.dynamo_config, "trace_autograd_ops"):
            return lacking("trace_autograd_ops in Dynamo", "inductor_traced_autograd", "2.13")
        return super().unavailable(device)

    @contextmanager
    def switches(self) -> Iterator[None]:
        with super().switches(), compat.dynamo_config.patch(trace_autograd_ops=True):
            yield

    def recipe(self) -> Recipe:
        return super().recipe().after("torch._dynamo.config.trace_autograd_ops = True")
