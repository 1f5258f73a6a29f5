"""The one object walk, shared by the judge, the guards, the dry run and the reproducer.

`parts` and `holders.holders_of` cover data, and `scopes` covers functions, classes and modules. `edges`
joins them, and each caller chooses how far to follow.
"""

import enum
import functools
import gc
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from gradgauge.base import compat
from gradgauge.base.objects import holders, scopes
from gradgauge.base.objects.holders import Absent, Fields

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...), types.CodeType}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
)
_SEALED = """logging threading _thread io _io weakref _weakrefset typing pathlib queue multiprocessing
concurrent asyncio unittest _pytest sympy dataclasses os numpy fractions torch.fx.graph torch.fx.node
torch._ops torch._library torch._dynamo torch.utils.data torch.utils.hooks torch._C gradgauge.joint
gradgauge.base.objects"""


class Wrapper:
    """A compiled callable. The walk sees only what it wraps."""

    __slots__ = ()
    __wrapped__: Any


@dataclass(frozen=True)
class Edge:
    """A value that an object holds.

    Attributes:
        step: What follows the object's expression to reach the value, such as `.weight` or `[0]`.
        around: What precedes that expression, where a function must be called on it.
        holder: Where the value is stored under `key`; None if it cannot be replaced.
        name: The variable or attribute that holds it.
    """

    value: Any
    step: str
    around: str = ""
    holder: Any = None
    key: Any = None
    name: str = ""

    def source(self, parent: str) -> str:
        return f"{self.around}{parent}{self.step}"

    def get(self) -> Any:
        is_fields = isinstance(self.holder, Fields)
        return dict(holders.items(self.holder))[self.key] if is_fields else self.holder[self.key]

    def set(self, value: Any) -> None:
        if isinstance(self.holder, Fields):
            self.holder.set(self.key, value)
        else:
            self.holder[self.key] = value

    @property
    def place(self) -> tuple[int, Any]:
        """The same for two edges only if they end in the same variable or item."""
        return id(self.holder.owner if isinstance(self.holder, Fields) else self.holder), self.key

    @property
    def scope(self) -> dict[str, Any] | None:
        """The module's globals, if the value is one of them."""
        is_global = isinstance(self.holder, Fields) and type(self.holder.owner) is dict
        return self.holder.owner if is_global else None


@functools.cache
def is_opaque(kind: type) -> bool:
    """Whether objects of this type are known by identity alone."""
    if issubclass(kind, torch.nn.Module):
        return False
    home, sealed = f"{kind.__module__}.", (enum.Enum, type, compat.ScriptFunction, compat.ScriptMethod)
    return issubclass(kind, sealed) or home.startswith(tuple(f"{name}." for name in _SEALED.split()))


def parts(thing: Any) -> dict[str, Any] | None:
    """What an object that cannot be changed is made of, by the step that reaches each part."""
    if isinstance(thing, Wrapper):
        return {".__wrapped__": thing.__wrapped__}
    if isinstance(thing, types.MethodType):
        return {".__self__": thing.__self__, ".__func__": thing.__func__}
    if isinstance(thing, types.BuiltinMethodType | types.MethodWrapperType):
        return {".__qualname__": thing.__qualname__, ".__self__": thing.__self__}
    if isinstance(thing, functools.partial):
        return {".func": thing.func, ".args": thing.args, ".keywords": thing.keywords}
    if isinstance(thing, staticmethod | classmethod):
        return {".__func__": thing.__func__}
    if isinstance(thing, property):
        return {".fget": thing.fget}
    if isinstance(thing, types.MappingProxyType):
        return {"": gc.get_referents(thing)[0]}
    if isinstance(thing, slice):
        return {".start": thing.start, ".stop": thing.stop, ".step": thing.step}
    if isinstance(thing, weakref.ref):
        return {"()": thing()}
    return None


def edges(thing: Any, is_wanted: Callable[[Any, Any], bool] | None = None) -> Iterator[Edge]:
    """Everything that `thing` holds directly. For a function, that includes the globals that it names.

    `is_wanted` picks among an instance's attributes, by name and value.
    """
    kind: Any = type(thing)
    if isinstance(thing, types.FunctionType):
        names = iter(thing.__code__.co_freevars)
        for holder in scopes.of_function(thing):
            if name := next(names, None):
                step = f", {name!r}).{{}}"
                yield from (replace(edge, around="cell_of(", name=name) for edge in _held(holder, step))
            elif isinstance(holder, Fields) or holder is vars(thing):
                yield from _held(holder, ".{}")
    elif isinstance(thing, type):
        for holder in scopes.of_class(thing, all_methods=True):
            yield from _held(holder, ".{}")
        yield from (Edge(base, f".__bases__[{place}]") for place, base in enumerate(thing.__bases__))
    elif isinstance(thing, types.ModuleType):
        for holder in scopes.of_module(thing):
            yield from _held(holder, ".{}")
    elif (fixed := parts(thing)) is not None:
        yield from (Edge(part, step) for step, part in fixed.items())
    elif isinstance(thing, threading.local):
        yield from _held(vars(thing), ".{}")
    elif not is_opaque(kind):
        if isinstance(thing, tuple):
            yield from (Edge(part, f"[{place}]") for place, part in enumerate(holders.tuple_parts(thing)))
        elif isinstance(thing, set | frozenset):
            yield from (Edge(member, f")[{place}]", "list(") for place, member in enumerate(thing))
        elif isinstance(thing, dict | list | deque):
            yield from _held(thing, "[{!r}]")
        for holder in holders.holders_of(thing):
            yield from () if holder is thing else _held(holder, ".{}", is_wanted)
        if scopes.is_worth_following(kind):
            yield Edge(kind, ")", "type(")


def _held(holder: Any, step: str, is_wanted: Callable[[Any, Any], bool] | None = None) -> Iterator[Edge]:
    for key, value in holders.items(holder):
        if value is not Absent and (is_wanted is None or is_wanted(key, value)):
            shown = ... if isinstance(key, torch.Tensor) else key
            yield Edge(value, step.format(shown), "", holder, key, key if type(key) is str else "")
