"""Keeping a check from the rest of the program: its other threads, its signal handlers and its logs."""

import builtins
import io
import logging
import os
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from gradgauge.base.objects.threads import on_this_thread
from gradgauge.errors import is_user_file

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
def unseen(stand_ins: Mapping[tuple[Any, str], Callable[..., Any]]) -> Iterator[None]:
    """This thread calls the stand-ins and writes no output. Every other one calls what it did before."""
    own = {**_MUTED, **stand_ins}
    by_id = {id(vars(holder)[name]): stand_in for (holder, name), stand_in in own.items()}
    for module in filter(_is_users_module, list(sys.modules.values())):  # `from random import random`
        for name, value in list(vars(module).items()):
            if id(value) in by_id and not isinstance(value, types.MethodType):  # a method is copied
                own[module, name] = by_id[id(value)]
    with on_this_thread(own):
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
