"""Keeping a check from the rest of the program: its other threads, its signal handlers and its logs."""

import builtins
import io
import logging
import os
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gradgauge.errors import is_user_file
from gradgauge.objects.introspection import mentioned_names, nested_codes
from gradgauge.objects.scopes import is_users

_OPEN = io.open


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if isinstance(file, int) or not {*mode} & {*"wxa"}:
        return _OPEN(file, mode, *args, **kwargs)
    return _OPEN(os.devnull, mode.replace("x", "w"), *args, **kwargs)


# The real call has printed, logged and saved already.
_MUTED = {
    (builtins, "print"): _nothing,
    (logging.Logger, "handle"): _nothing,
    (torch, "save"): _nothing,
    (builtins, "open"): _open,
    (io, "open"): _open,
}


@contextmanager
def on_this_thread(stand_ins: Mapping[tuple[Any, str], Callable[..., Any]]) -> Iterator[None]:
    """This thread calls the stand-ins and writes no output. Every other one calls what it did before."""
    thread, routers = [threading.get_ident()], dict[int, Any]()

    def routing(plain: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (own if threading.get_ident() in thread else plain)(*args, **kwargs)

    def put(holder: Any, name: str, plain: Any) -> None:
        setattr(holder, name, routers[id(plain)])
        stack.callback(setattr, holder, name, plain)

    with ExitStack() as stack:
        stack.callback(thread.clear)  # for whoever has kept a router
        for (holder, name), own in {**_MUTED, **stand_ins}.items():
            plain = vars(holder)[name]
            routers.setdefault(id(plain), routing(plain, own))
            put(holder, name, plain)
        for module in filter(_is_users_module, list(sys.modules.values())):  # `from random import random`
            for name, value in list(vars(module).items()):
                if id(value) in routers and not isinstance(value, types.MethodType):  # a method is copied
                    put(module, name, value)
        yield


def _is_users_module(module: Any) -> bool:
    return type(module) is types.ModuleType and is_user_file(vars(module).get("__file__") or "<frozen")


@contextmanager
def signals_deferred() -> Iterator[None]:
    """A handler would run inside the check, where it sees copies and its exception is taken for ours."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = signal.valid_signals() if is_main else ()
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    arrived: list[Any] = []
    for number in handlers:
        signal.signal(number, lambda number, frame: arrived.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in arrived:
            handlers[number](number, sys._getframe())


def detached(fn: Any) -> Any:
    """The function with globals and closure cells of its own, where another thread runs the user's code.

    A replay binds those variables to copies, and that thread would then train or read the copy of a model.
    """
    others = (top for thread, top in sys._current_frames().items() if thread != threading.get_ident())
    if not any(
        is_user_file(frame.f_code.co_filename) for top in others for frame, _ in traceback.walk_stack(top)
    ):
        return fn
    twins: dict[int, Any] = {}

    def twin(thing: Any) -> Any:
        if not (isinstance(thing, types.FunctionType) and is_users(thing)):
            return thing
        if id(thing) in twins:
            return twins[id(thing)]
        if any(mentioned_names(code, "STORE_GLOBAL") for code in nested_codes(thing.__code__)):
            return thing  # a method may read what it writes
        scope = twins.setdefault(id(thing.__globals__), dict(thing.__globals__))
        cells = tuple(twins.setdefault(id(cell), types.CellType()) for cell in thing.__closure__ or ())
        made = twins[id(thing)] = types.FunctionType(thing.__code__, scope, None, thing.__defaults__, cells)
        made.__kwdefaults__, made.__qualname__ = thing.__kwdefaults__, thing.__qualname__
        vars(made).update(vars(thing))
        scope.update(
            {name: twin(scope[name]) for name in mentioned_names(thing.__code__, "GLOBAL") if name in scope}
        )
        for own, shared in zip(cells, thing.__closure__ or (), strict=True):
            if shared != types.CellType():
                own.cell_contents = twin(shared.cell_contents)
        return made

    return twin(fn)
