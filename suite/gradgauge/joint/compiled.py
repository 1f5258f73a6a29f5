"""`gradgauge.compile`, and what it returns."""

import functools
import inspect
import os
import types
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from gradgauge.base import compat
from gradgauge.base.objects import pytree
from gradgauge.base.objects.walk import Wrapper
from gradgauge.engines import Engine, find_engine
from gradgauge.errors import UsageError
from gradgauge.joint.autograd.executable import BuildCache, Stats
from gradgauge.joint.cache.trace_cache import Options, TraceCache
from gradgauge.joint.capture import substitute
from gradgauge.joint.saved import saving

_UNCOMPILED_CALLS = 8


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
        # Export has its file judged, and so lies above this package.
        from gradgauge.deploying.exporting import export

        export(self._trace_cache, path, metadata)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy is compiled afresh."""
        trace_cache = self._trace_cache
        return functools.partial(compile, **vars(trace_cache.options)), (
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

    __slots__ = ("_bare_forward", "_original", "_trace_cache", "_uncompiled")

    def __init__(self, trace_cache: TraceCache, original: nn.Module) -> None:
        object.__setattr__(self, "_trace_cache", trace_cache)
        object.__setattr__(self, "_original", original)
        object.__setattr__(self, "_uncompiled", Counter())
        object.__setattr__(self, "_bare_forward", None)
        object.__setattr__(self, "__dict__", vars(original))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For trainers that ask for their own kind of module, and for `super()` in the original's methods."""
        return type(self) if isinstance(self.__wrapped__, compat.ScriptModule) else type(self.__wrapped__)

    @property
    def __wrapped__(self) -> Any:
        return object.__getattribute__(self, "_original")

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__.forward)

    @property
    def forward(self) -> Any:  # type: ignore[override]
        """It leaves out the module's hooks, as the original's does."""
        original, cache = self.__wrapped__, self._trace_cache
        if not compat.call_adds_to_forward(original):
            return self
        if self._bare_forward is None or self._bare_forward.__wrapped__ != original.forward:
            bare = CompiledFunction(TraceCache(original.forward, cache.build_cache, cache.options))
            object.__setattr__(self, "_bare_forward", bare)
        return self._bare_forward

    def __getattr__(self, name: str) -> Any:
        """A method is bound to the compiled module, so that its `self(x)` is a compiled call."""
        original = object.__getattribute__(self, "_original")
        found = getattr(original, name)
        if not (inspect.ismethod(found) and found.__self__ is original and isinstance(self, type(original))):
            return found
        method = found.__func__
        return types.MethodType(method if self._has_run() else _counted(method), self)

    def _has_run(self) -> bool:
        return bool(self.stats.forward_runs or self.stats.eager_runs)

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


def _counted(method: Callable[..., Any]) -> Callable[..., Any]:
    """Solvers call a method such as `f`, and may never call the module."""

    @functools.wraps(method)
    def counted(module: CompiledModule, *args: Any, **kwargs: Any) -> Any:
        result = method(module, *args, **kwargs)
        if not module._has_run() and pytree.tensors(result):
            module._uncompiled[name := method.__name__] += 1
            if module._uncompiled[name] == _UNCOMPILED_CALLS:
                warnings.warn(
                    f"gradgauge has compiled nothing, since {name} does not call the module. "
                    f"Compile the method: module.{name} = gradgauge.compile(module.{name}).",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return result

    return counted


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
    fn: Callable[..., Any],
    engine: str | Engine = "inductor",
    *,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    assume_constant: Iterable[str] = (),
    rewrite: bool = True,
    **options: Any,
) -> Any:
    """Compile a module or function together with its derivatives, of any order.

    Nothing is traced until the first call. A call that differs from those traced, in sizes, modes,
    Python state or the branches that its data takes, is traced anew. What cannot be traced runs in
    eager, with one warning that names the line.

    Args:
        fn: A module or function. It may call `autograd.grad`, `backward` and an optimiser.
        engine: `inductor`, `onnxruntime`, `tensorrt`, `eager`, or an `Engine`.
        dynamic: Whether arguments' sizes are symbolic. By default, those likely or seen to vary are.
        fullgraph: Raise `UsageError` in place of running a call in eager.
        assume_constant: Things that no guard can watch and that never change, as the warning names them.
        rewrite: Compute nested derivatives in Taylor mode where that takes less work.
        options: The engine's own. Inductor's are `times_products` and the keys of its config.

    Returns:
        A callable with `fn`'s signature and results, and a module if `fn` is one. It has `stats`,
        `prepare`, `save` and `export`.

    Examples:
        >>> def slope(x):
        ...     return torch.autograd.grad(x.pow(3).sum(), x, create_graph=True)[0]
        >>> x = torch.tensor([2.0], requires_grad=True)
        >>> gradgauge.compile(slope, engine="eager")(x).backward()
        >>> x.grad
        tensor([12.])
    """
    if not callable(fn) or isinstance(fn, type):
        raise UsageError(f"Cannot compile {fn!r}. Give a function, or an instance of a module.")
    if not isinstance(dynamic, bool | None):
        raise UsageError(f"dynamic is {dynamic!r}. Give True, False or None.")
    is_list = isinstance(assume_constant, list | tuple | set)
    names: tuple[Any, ...] = tuple(assume_constant) if is_list else (assume_constant,)
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"assume_constant is {assume_constant!r}. Give the names that the warning has.")
    own = Options(dynamic, fullgraph, names, rewrite)
    original = fn.__wrapped__ if isinstance(fn, CompiledCallable) else fn
    build_cache = BuildCache(find_engine(engine, **options), fullgraph)
    if isinstance(original, nn.parallel.DistributedDataParallel):
        return CompiledParallel(TraceCache(original.module, build_cache, own), original)
    trace_cache = TraceCache(original, build_cache, own)
    return (
        CompiledModule(trace_cache, original)
        if isinstance(original, nn.Module)
        else CompiledFunction(trace_cache)
    )
