"""`gradgauge.compile`, and what it returns."""

import functools
import inspect
import os
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from gradgauge.engines import Engine, find_engine
from gradgauge.errors import UsageError
from gradgauge.joint.autograd.executable import BuildCache, Stats
from gradgauge.joint.export import saving
from gradgauge.joint.frontend import substitute
from gradgauge.joint.guards.trace_cache import TraceCache
from gradgauge.objects.walk import Wrapper


class CompiledCallable(Wrapper):
    """Called as the original is."""

    __slots__ = ()
    _trace_cache: TraceCache

    @property
    def __wrapped__(self) -> Any:
        return self._trace_cache.fn

    @property
    def stats(self) -> Stats:
        """How often it was traced, built and run, and which ops the engine left to PyTorch."""
        return self._trace_cache.build_cache.stats

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if substitute.is_substituting() or torch.compiler.is_dynamo_compiling():
            return self._trace_cache.fn(*args, **kwargs)  # becomes part of the caller's graph
        return self._trace_cache(args, kwargs)

    def prepare(self, *args: Any, **kwargs: Any) -> None:
        """Trace this call and build its forward, without the call's effects on buffers or other state."""
        self._trace_cache.prepare(args, kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and the graphs of the calls made so far, for `gradgauge.joint.load`."""
        saving.save(self._trace_cache, path)

    def export(self, path: str | os.PathLike[str], metadata: Mapping[str, Any] | None = None) -> None:
        """Write the last call as a `.pt2`, `.onnx` or `.plan` file, which needs no gradgauge."""
        from gradgauge.exporting import export  # which has the file judged, and so lies above this package

        export(self._trace_cache, path, metadata)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy is compiled afresh."""
        trace_cache = self._trace_cache
        return functools.partial(compile, dynamic=trace_cache.dynamic), (
            self.__wrapped__,
            trace_cache.build_cache.engine,
        )


class CompiledFunction(CompiledCallable):
    def __init__(self, trace_cache: TraceCache) -> None:
        self._trace_cache = trace_cache
        for name in functools.WRAPPER_ASSIGNMENTS:
            if hasattr(trace_cache.fn, name):
                setattr(self, name, getattr(trace_cache.fn, name))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        binds = instance is not None and inspect.isfunction(self._trace_cache.fn)
        return types.MethodType(self, instance) if binds else self


class CompiledModule(CompiledCallable, nn.Module):
    """Shares the original's attributes, so either may be trained, moved, hooked or loaded into."""

    __slots__ = ("_original", "_trace_cache")

    def __init__(self, trace_cache: TraceCache, original: nn.Module) -> None:
        object.__setattr__(self, "_trace_cache", trace_cache)
        object.__setattr__(self, "_original", original)
        object.__setattr__(self, "__dict__", vars(original))

    @property
    def __wrapped__(self) -> Any:
        return object.__getattribute__(self, "_original")

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__.forward)

    @property
    def forward(self) -> Any:  # type: ignore[override]
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def train(self, mode: bool = True) -> "CompiledModule":
        self.__wrapped__.train(mode)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> "CompiledModule":
        self.__wrapped__._apply(*args, **kwargs)
        return self

    def _save_to_state_dict(self, *args: Any) -> None:
        self.__wrapped__._save_to_state_dict(*args)

    def _load_from_state_dict(self, *args: Any) -> None:
        self.__wrapped__._load_from_state_dict(*args)

    def __repr__(self) -> str:
        return f"Compiled({self.__wrapped__!r})"


class CompiledParallel(CompiledModule):
    """DDP's own code runs on every call, around the compiled module."""

    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        parallel, inner = self.__wrapped__, self._trace_cache.fn
        parallel.module = CompiledModule(self._trace_cache, inner)  # type: ignore[arg-type]
        try:
            return parallel(*args, **kwargs)
        finally:
            parallel.module = inner


def compile(
    fn: Callable[..., Any], engine: str | Engine = "inductor", *, dynamic: bool | None = None, **options: Any
) -> Any:
    """Compile a module or function together with its derivatives, of any order.

    Nothing is traced until the first call. A call that differs from those traced, in sizes, modes,
    Python state or the branches that its data takes, is traced anew; what cannot be traced raises
    `UsageError` with the line.

    Args:
        fn: A module or function. It may call `autograd.grad`, `backward` and an optimiser.
        engine: `inductor`, `onnxruntime`, `tensorrt`, `eager`, or an `Engine`.
        dynamic: Whether arguments' sizes are symbolic. By default, those likely or seen to vary are.
        options: The engine's own.

    Returns:
        A callable with `fn`'s signature and results, and a module if `fn` is one. It has `stats`,
        `prepare`, `save` and `export`.
    """
    if not callable(fn) or isinstance(fn, type):
        raise UsageError(f"Cannot compile {fn!r}. Give a function, or an instance of a module.")
    if not isinstance(dynamic, bool | None):
        raise UsageError(f"dynamic is {dynamic!r}. Give True, False or None.")
    original = fn.__wrapped__ if isinstance(fn, CompiledCallable) else fn
    build_cache = BuildCache(find_engine(engine, **options))
    if isinstance(original, nn.parallel.DistributedDataParallel):
        return CompiledParallel(TraceCache(original.module, build_cache, dynamic), original)
    trace_cache = TraceCache(original, build_cache, dynamic)
    return (
        CompiledModule(trace_cache, original)
        if isinstance(original, nn.Module)
        else CompiledFunction(trace_cache)
    )
