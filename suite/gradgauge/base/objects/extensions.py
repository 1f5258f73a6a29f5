"""Code that is compiled, and is neither Python's, NumPy's nor PyTorch's. Nothing can see what it reads."""

import ctypes
import sys
import types
from _ctypes import CFuncPtr
from collections.abc import Iterable, Sequence
from functools import cache
from inspect import getattr_static
from typing import Any

from gradgauge.base.objects.scopes import is_settled

_PYBIND = "pybind11_builtins"
_FUNCTORCH = "functorch"  # a part of PyTorch
_CONTAINERS = ("tensordict", "optree")  # their compiled code only takes keys and trees apart


def extension_of(thing: Any) -> str:
    """The package of such a function or class, or of an object of that class. For anything else, nothing."""
    kind: Any = type(thing)
    if kind is types.BuiltinFunctionType:  # a method names no module
        return _foreign(thing.__module__) if thing.__module__ else extension_of(thing.__self__)
    if issubclass(kind, type):  # Python reports neither a call of it nor a read of a property
        return _of_class(thing)
    if issubclass(kind, types.ModuleType) or not (package := _of_class(kind)):
        return ""
    # The functions of Cython and nanobind share one class, whichever package they are from.
    return _foreign(thing.__module__) if callable(thing) and hasattr(thing, "__qualname__") else package


def within_reach(values: Iterable[Any], names: Sequence[str]) -> set[str]:
    """The packages of these values, of their items, and of their attributes with these names.

    A function that is written in C is left out, since Python reports each call of one.
    """
    reached: list[Any] = []
    for value in values:
        if type(value) in (dict, list, tuple):
            reached += value.values() if type(value) is dict else value
        else:
            reached += [value, *(getattr_static(value, name, None) for name in names)]
    return {extension_of(x) for x in reached if type(x) is not types.BuiltinFunctionType} - {""}


@cache
def _of_class(kind: Any) -> str:
    if issubclass(kind, ctypes.CDLL | CFuncPtr):
        return "ctypes"
    for derived, base in zip((kind, *kind.__mro__), kind.__mro__[:-1], strict=False):
        slots = vars(base).get("__new__"), vars(base).get("__call__")
        if any(type(slot) in (types.BuiltinFunctionType, types.WrapperDescriptorType) for slot in slots):
            home = base.__module__ if type(base.__module__) is str else base.__name__
            # A base may name no real package: pybind11's does not, nor one whose module is a bare `_C`.
            is_real = home.partition(".")[0] in sys.modules or type(derived.__module__) is not str
            return _foreign(home if is_real else derived.__module__)
    return ""


@cache
def _foreign(module: str | None) -> str:
    package = (module or "builtins").partition(".")[0]
    return "" if package in (_PYBIND, _FUNCTORCH, *_CONTAINERS) or is_settled(package) else package
