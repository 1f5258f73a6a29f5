"""Every private name of TorchScript that the backends use."""

import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from gradgauge.base import compat
from gradgauge.case.model_copy import fresh_function

_C: Any = torch._C
_recursive = compat.private("torch.jit._recursive")


def _switch(read: str, write: str) -> Callable[[bool], bool]:
    def swap(value: bool) -> bool:
        before = getattr(_C, read)()
        getattr(_C, write)(value)
        return before

    return swap


# Each sets a switch and returns what it was.
_SWITCHES: dict[str, Callable[[bool], bool]] = {
    "profiling_executor": lambda value: _C._jit_set_profiling_executor(value),
    "profiling_mode": lambda value: _C._jit_set_profiling_mode(value),
    "nnc": _switch("_jit_texpr_fuser_enabled", "_jit_set_texpr_fuser_enabled"),
    "nnc_needs_llvm": _switch("_jit_get_te_must_use_llvm_cpu", "_jit_set_te_must_use_llvm_cpu"),
    "fuse_on_cpu": _switch("_jit_can_fuse_on_cpu", "_jit_override_can_fuse_on_cpu"),
    "fuse_on_gpu": _switch("_jit_can_fuse_on_gpu", "_jit_override_can_fuse_on_gpu"),
    "legacy_on_cpu": _switch("_jit_can_fuse_on_cpu_legacy", "_jit_override_can_fuse_on_cpu_legacy"),
    "onednn": _switch("_jit_llga_enabled", "_jit_set_llga_enabled"),
    "nvfuser": _switch("_jit_nvfuser_enabled", "_jit_set_nvfuser_enabled"),
}
# The same switches in a script, which may meet a release that lacks one.
_SETTERS = {
    "profiling_executor": "_jit_set_profiling_executor",
    "profiling_mode": "_jit_set_profiling_mode",
    "nnc": "_jit_set_texpr_fuser_enabled",
    "nnc_needs_llvm": "_jit_set_te_must_use_llvm_cpu",
    "fuse_on_cpu": "_jit_override_can_fuse_on_cpu",
    "fuse_on_gpu": "_jit_override_can_fuse_on_gpu",
    "legacy_on_cpu": "_jit_override_can_fuse_on_cpu_legacy",
    "onednn": "_jit_set_llga_enabled",
    "nvfuser": "_jit_set_nvfuser_enabled",
}
UNOPTIMISED = "torch._C._set_graph_executor_optimize(False)"


def as_source(settings: Mapping[str, bool]) -> tuple[str, ...]:
    return (
        "for switch, value in [",
        *(f"    ({_SETTERS[name]!r}, {value!r})," for name, value in settings.items()),
        "]:",
        "    if hasattr(torch._C, switch):",
        "        getattr(torch._C, switch)(value)",
    )


@contextmanager
def switched(settings: Mapping[str, bool]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in settings.items():
            stack.callback(_SWITCHES[name], _SWITCHES[name](value))
        yield


def has_nvfuser() -> bool:
    """Where nvFuser is gone its switch remains, and does nothing."""
    with suppress(RuntimeError, AttributeError), switched({"nvfuser": True}):
        return bool(_C._jit_nvfuser_enabled())
    return False


def script_afresh(fn: Any) -> Any:
    """`torch.jit.script`, past the caches that would hand back an executor that is already warm."""
    if isinstance(fn, torch.jit.ScriptFunction):
        return fresh_function(fn)
    if isinstance(fn, types.FunctionType):
        model_copy = types.FunctionType(
            fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__
        )
        model_copy.__annotations__, model_copy.__kwdefaults__ = fn.__annotations__, fn.__kwdefaults__
        vars(model_copy).update(vars(fn))
        return torch.jit.script(model_copy)
    store, _recursive.concrete_type_store = _recursive.concrete_type_store, _recursive.ConcreteTypeStore()
    try:
        return torch.jit.script(fn)
    finally:
        _recursive.concrete_type_store = store


def _holds_tensors(value: Any) -> bool:
    return "Tensor" in value.type().annotation_str


def _ops(block: Any, inside: bool = False) -> Iterator[tuple[str, bool]]:
    for node in block.nodes():
        kind = node.kind()
        if kind != "prim::FallbackGraph" and node.hasAttribute("Subgraph"):
            yield from _ops(node.g("Subgraph"), inside or kind == "prim::DifferentiableGraph")
        elif not kind.startswith("prim::") and any(map(_holds_tensors, node.outputs())):
            yield kind, inside
        for inner in node.blocks():
            yield from _ops(inner, inside)


def has_ops(scripted: Any) -> bool:
    """False where everything is handed back to Python."""
    return any(True for _ in _ops(scripted.inlined_graph))


def derivative_sources(scripted: Any) -> dict[str, list[str]]:
    """Which ops TorchScript differentiates by its own formulas, and which it leaves to autograd."""
    try:
        plans = scripted.get_debug_state().execution_plans.values()
        ops = {op for plan in plans for op in _ops(plan.graph)}
    except RuntimeError:  # the executor has not finished profiling
        return {}
    return {
        "own_formulas": sorted(kind for kind, inside in ops if inside),
        "left_to_autograd": sorted(kind for kind, inside in ops if not inside),
    }
