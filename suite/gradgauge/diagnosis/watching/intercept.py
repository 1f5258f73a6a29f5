"""Getting between a program and what it has compiled."""

import functools
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from gradgauge.base import compat
from gradgauge.diagnosis.watching.compilers import Compiler, Dynamo, Joint, TorchScript
from gradgauge.diagnosis.watching.ledger import DEFAULT_EVERY, DEFAULT_OUTPUT, Ledger
from gradgauge.diagnosis.watching.session import THREAD, Session, unwatched
from gradgauge.diagnosis.watching.watched import Watched
from gradgauge.errors import UsageError
from gradgauge.joint.cache.trace_cache import TraceCache
from gradgauge.joint.compiled import CompiledCallable

Model = TypeVar("Model")

_MARK = "_gradgauge_watched"
_everything: Session | None = None  # the run that watches every compiled callable, if there is one
# Calls of `watch` that name one folder add to it.
_ledger = cache(Ledger)
_names: defaultdict[Path, Counter[str]] = defaultdict(Counter)


def _wrapped(run: Callable[..., Any], watch: Callable[..., Any]) -> Callable[..., Any]:
    """Inside a compiled call it only passes the call on, with no frame for Dynamo to compile."""

    def watching(*args: Any, **kwargs: Any) -> Any:
        if THREAD.is_inside or torch.compiler.is_dynamo_compiling() or compat.dynamo_callback() is not None:
            return run(*args, **kwargs)
        return watch(partial(run, *args, **kwargs), args, kwargs)

    compat.skip_frames_of(watching)
    return watching


def _around_dynamo(session: Session, compiled: Any) -> Any:
    compiler = Dynamo.of(*compat.context_and_function(compiled))
    wrapper = functools.wraps(compiled)(_wrapped(compiled, Watched(session, compiler)))
    compat.stand_in_for_compiled(wrapper)
    vars(wrapper)[_MARK] = True
    return wrapper


def _on_object(thing: Any, describe: Callable[[Any], Compiler], run: Any, args: Any, kwargs: Any) -> Any:
    watched = vars(thing).get(_MARK)
    if watched is None and _everything:
        with suppress(RuntimeError):  # a method of a C++ class, which belongs to no module
            watched = vars(thing)[_MARK] = Watched(_everything, describe(thing))
    return watched(run, args, kwargs) if watched else run()


@cache
def _patch_classes() -> None:
    """These callables cannot be swapped for wrappers, so their classes look for a mark on each."""
    run_trace = TraceCache.__call__

    def traced_or_eager(cache: TraceCache, args: Any, kwargs: Any) -> Any:
        return cache.fn(*args, **kwargs) if THREAD.is_judging else run_trace(cache, args, kwargs)

    compat.skip_frames_of(traced_or_eager)
    TraceCache.__call__ = _wrapped(  # type: ignore[method-assign]
        traced_or_eager, lambda run, given, _: _on_object(given[0], Joint.of, run, *given[1:])
    )
    kind: Any
    for kind in (torch.jit.ScriptFunction, torch.ScriptMethod):
        kind.__call__ = _wrapped(
            kind.__call__,
            lambda run, given, named: _on_object(given[0], TorchScript.of, run, given[1:], named),
        )


def watch_everything(session: Session) -> None:
    """From now on, and for as long as the process lives."""
    global _everything
    compat.require("watch")
    _everything, trace = session, getattr(torch.jit, "trace", None)
    _patch_classes()

    def on_compile(compiled: Any) -> Any:
        return compiled if THREAD.is_inside else _around_dynamo(session, compiled)

    compat.on_torch_compile(on_compile)
    if trace is None:
        return

    @functools.wraps(trace)
    def watched_trace(func: Any, *args: Any, **kwargs: Any) -> Any:
        if THREAD.is_inside:
            return trace(func, *args, **kwargs)
        traced = unwatched(partial(trace, func, *args, **kwargs))  # it runs the trace to check it
        script = getattr(traced, "forward", traced)
        if traced is not func and isinstance(script, torch.jit.ScriptFunction | torch.ScriptMethod):
            original = getattr(func, "__self__", func) if isinstance(traced, nn.Module) else func
            vars(script)[_MARK] = Watched(session, TorchScript.of(script, original))
        return traced

    torch.jit.trace = watched_trace


def watch(model: Model, every: int = DEFAULT_EVERY, *, output: str | os.PathLike[str] | None = None) -> Model:
    """Compare a compiled model's real steps with eager while it trains, and warn of the first fault.

    Args:
        model: What `torch.compile`, `gradgauge.compile` or TorchScript returned, or a module that holds such.
        every: Besides the first steps and those after a recompile, each step with a multiple of this number.
        output: The folder for results and case files. By default only a fault is saved, in `outputs/watch`.

    Returns:
        The model itself. Only a function from `torch.compile` is wrapped, and must be replaced by the result.
    """
    if type(every) is not int or every < 1:
        raise UsageError(f"every is {every!r}. Give a whole number of steps, at least 1.")
    compat.require("watch")
    folder = Path(DEFAULT_OUTPUT if output is None else output).expanduser().absolute()
    ledger = partial(_ledger, folder)
    warn = partial(warnings.warn, category=RuntimeWarning)
    session = Session(
        every, ledger, warn, saves=output is not None, warns_of_skips=True, names=_names[folder]
    )
    if compat.is_compile_wrapper(model):
        watched: Any = model if _MARK in vars(model) else _around_dynamo(session, model)
    elif _watch_in_place(session, model):
        watched = model
    else:
        raise UsageError(
            f"This {type(model).__name__} is not compiled, and holds no compiled module. "
            "Compile it first: gradgauge.watch(torch.compile(model))."
        )
    if output is not None:
        ledger()  # refuses an unusable folder now
    return watched


def _watch_in_place(session: Session, thing: Any) -> bool:
    """Returns whether anything in it is compiled."""
    if isinstance(thing, torch.jit.ScriptModule) and hasattr(thing, "forward"):
        thing = thing.forward
    if isinstance(thing, CompiledCallable | torch.jit.ScriptFunction | torch.ScriptMethod):
        _patch_classes()
        marked = thing._trace_cache if isinstance(thing, CompiledCallable) else thing
        compiler = Joint.of(marked) if isinstance(marked, TraceCache) else TorchScript.of(marked)
        vars(marked).setdefault(_MARK, Watched(session, compiler))
        return True
    if not isinstance(thing, nn.Module):
        return False
    own = {name: value for name, value in vars(thing).items() if compat.is_compile_wrapper(value)}
    vars(thing).update(
        {name: _around_dynamo(session, fn) for name, fn in own.items() if _MARK not in vars(fn)}
    )
    return bool(own) or any([_watch_in_place(session, child) for child in thing.children()])  # noqa: C419
