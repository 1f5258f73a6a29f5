"""What a watch needs to know of each kind of compiled callable."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gradgauge.backends.base import Evidence
from gradgauge.base import compat
from gradgauge.errors import Unfit
from gradgauge.joint.cache.trace_cache import TraceCache

_THROUGH_AOT = ("inductor", "aot_eager")


@dataclass
class Compiler:
    """A compiled callable's origin.

    Attributes:
        fn: What was compiled.
        backend: With `options`, what `gradgauge check` calls this compiler.
        has_compiled: Whether any of its calls has built a graph.
    """

    fn: Any
    backend: str
    options: dict[str, Any] = field(default_factory=dict)
    has_compiled: bool = False
    first_steps = 2

    @property
    def name(self) -> str:
        fn = Compiler.eager(self)
        names = (getattr(fn, attribute, None) for attribute in ("original_name", "__name__", "name"))
        return next((name for name in names if isinstance(name, str)), type(fn).__name__).strip("<>")

    def eager(self) -> Any:
        """What eager runs in its place. DDP adds nothing to this rank's share of a gradient."""
        return self.fn.module if isinstance(self.fn, nn.parallel.DistributedDataParallel) else self.fn

    def takes_buffers(self) -> bool:
        """Whether the next call starts by overwriting its buffers with another rank's."""
        fn = self.fn
        is_parallel = isinstance(fn, nn.parallel.DistributedDataParallel)
        return is_parallel and fn.process_group.rank() != 0 and bool(fn.will_sync_module_buffers())

    def counts(self) -> tuple[int, int]:
        """A number that changes whenever it compiles, and the runs of compiled code if it counts them."""
        return 0, 0

    def evidence(self, runs: int, nodes: set[str]) -> Evidence | None:
        """Whether compiled code ran in a call, given the runs before it and its autograd nodes."""
        return Evidence(forward=1)

    def flags(self) -> list[str]:
        options = (f"{key}={json.dumps(value)}" for key, value in self.options.items())
        return ["--backend", self.backend, *(word for option in options for word in ("--option", option))]


class Dynamo(Compiler):
    @classmethod
    def of(cls, context: Any, fn: Callable[..., Any]) -> "Dynamo":
        backend, options = compat.compile_arguments(context)
        return cls(compat.compiled_target(fn), backend, options)

    def counts(self) -> tuple[int, int]:
        return compat.graphs_compiled(), 0

    def evidence(self, runs: int, nodes: set[str]) -> Evidence | None:
        if any(node.startswith("CompiledFunction") for node in nodes):
            return Evidence(1, 1)
        leaves_no_node = not nodes or self.backend not in _THROUGH_AOT
        if leaves_no_node and self.has_compiled:
            return None
        return Evidence(0, fallback="Dynamo left the call to eager, as it does past its recompile limit")

    def flags(self) -> list[str]:
        if self.backend in _THROUGH_AOT:
            return super().flags()
        return Compiler(self.fn, "aot_eager", {**self.options, "backend": self.backend}).flags()


@dataclass
class Joint(Compiler):
    stats: Any = None

    @classmethod
    def of(cls, trace_cache: TraceCache) -> "Joint":
        built, dynamic = trace_cache.build_cache, trace_cache.options.dynamic
        options = {} if dynamic is None else {"dynamic": dynamic}
        return cls(trace_cache.fn, f"joint_{built.engine.name}", options, stats=built.stats)

    def counts(self) -> tuple[int, int]:
        return self.stats.traces, self.stats.forward_runs

    def evidence(self, runs: int, nodes: set[str]) -> Evidence | None:
        return Evidence(self.stats.forward_runs - runs, fallback="gradgauge.compile ran the call in eager")


@dataclass
class TorchScript(Compiler):
    """Eager is the same graph, not optimised; or for a trace, the Python code if that is known."""

    method: str = "forward"
    traced: Any = None
    first_steps = 3  # it profiles the first calls, and optimises after them

    @classmethod
    def of(cls, script: Any, traced: Any = None) -> "TorchScript":
        backend = "jit_script" if traced is None else "jit_trace"
        if isinstance(script, torch.jit.ScriptFunction):
            return cls(script, backend, traced=traced)
        return cls(compat.module_of_method(script), backend, method=script.name, traced=traced)

    def eager(self) -> Any:
        if self.method != "forward":
            raise Unfit(f"of a TorchScript module only forward is judged, and this is {self.method}")
        if isinstance(self.traced, nn.Module) and _tensors(self.traced) != _tensors(self.fn):
            return self.fn  # the two have parted, as they do when one is moved
        return self.fn if self.traced is None else self.traced


def _tensors(module: nn.Module) -> set[int]:
    return {*map(id, module.parameters()), *map(id, module.buffers())}
