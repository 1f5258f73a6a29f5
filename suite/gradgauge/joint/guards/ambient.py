"""What a trace read outside the model's objects: libraries' functions, torch's switches, the environment.

These are guarded for each trace and not for the whole state, so that learning of one keeps earlier traces.
"""

import builtins
import dis
import marshal
import os
import sys
import types
from abc import ABCMeta
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist

from gradgauge.base import compat
from gradgauge.base.objects import holders, scopes
from gradgauge.base.objects.introspection import mentioned_names
from gradgauge.base.objects.twins import original_scope

Reader = Callable[[], Any]
_PLAIN = (bool, int, float, str, type(None))
_SWITCHES = tuple(str(Path(torch.__file__).with_name(name)) for name in ("backends", "__init__.py"))
_CLASS_CHECKS = (ABCMeta.__instancecheck__.__code__, ABCMeta.__subclasscheck__.__code__)
_ATTENTION = [f"{kernel}_sdp_enabled" for kernel in ("flash", "math", "mem_efficient", "cudnn")]
_DEPTH_OF_A_TABLE = 6
_OWN = ("self", "cls")
ENVIRONMENT_LOOKUP = type(os.environ).__getitem__.__code__


@dataclass(frozen=True, eq=False)
class _Variable:
    """Reads an entry of a module's namespace, or an attribute of a class."""

    owner: Any
    name: str

    def __call__(self, default: Any = None) -> Any:
        read: Any = dict.get if type(self.owner) is dict else getattr
        return read(self.owner, self.name, default)


def _merged(readers: Iterable[Reader]) -> list[Reader]:
    """One reader, which runs in C, for all the variables of each owner. It raises if one is gone."""
    owners: dict[int, tuple[Any, list[str]]] = {}
    merged: list[Reader] = []
    for read in readers:
        if isinstance(read, _Variable) and read(holders.Absent) is not holders.Absent:
            owners.setdefault(id(read.owner), (read.owner, []))[1].append(read.name)
        else:
            merged.append(read)
    return merged + [
        partial((itemgetter if type(owner) is dict else attrgetter)(*names), owner)
        for owner, names in owners.values()
    ]


class AmbientGuard:
    def __init__(self, readers: dict[Any, tuple[str, Reader]]) -> None:
        self._named: list[tuple[str, Reader, Any]] = []
        for name, read in readers.values():
            with suppress(TypeError, RuntimeError, AttributeError):  # a getter that takes arguments
                is_plain = callable(value := read()) or isinstance(value, (*_PLAIN, bytes, property))
                if is_plain and [value] == [read()]:  # a `partialmethod` gives a new function each time
                    self._named.append((name, read, value))
        self._readers = _merged(read for _, read, _ in self._named)
        self._held = [read() for read in self._readers]

    def changed(self) -> str:
        """The name of something that differs now, or nothing."""
        try:
            if [read() for read in self._readers] == self._held:
                return ""
        except (KeyError, AttributeError):
            pass
        return next((name for name, read, held in self._named if [read()] != [held]), "")


@cache
def _dotted_names(code: types.CodeType, load: str = "LOAD_GLOBAL") -> list[list[str]]:
    """Each variable that the code loads, with the attributes that it takes of it in a row."""
    found: list[list[str]] = []
    chain: list[str] = []
    for step in dis.get_instructions(code):
        if step.opname == load:
            found.append(chain := [step.argval])
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            chain = []
    return found


class Ambient:
    """Gathers a reader for each such value, with its name, by a key that tells it from the others."""

    def __init__(self) -> None:
        self.readers: dict[Any, tuple[str, Reader]] = {}
        self._settled: set[tuple[types.CodeType, type | None]] = set()

    def note_code(self, frame: Any) -> None:
        """For code that runs for the first time: the functions that it names, and the method that it is."""
        code, is_users = frame.f_code, scopes.is_users(frame.f_globals)
        is_settled = scopes.is_settled(frame.f_globals.get("__name__"))
        for scope, name in bindings(code, original_scope(frame.f_globals)):
            # The walk leaves out a library's functions, and all of Python's and PyTorch's variables.
            is_left_out = callable(scope[name]) or scopes.is_settled(scope.get("__name__"))
            if not is_left_out or scopes.is_users(scope):
                continue
            if is_users and scope[name] is sys.modules:
                self.readers["modules"] = "sys.modules", sys.modules.__len__
            elif is_users and _may_change(scope[name]):  # such as `sys.argv`
                self.note_table(scope, name)
            elif not (is_settled and _is_bookkeeping(code, scope, name)):
                self.readers[id(scope), name] = f"{scope.get('__name__')}.{name}", _Variable(scope, name)
            if isinstance(kind := scope[name], type):
                for static in (x for x in code.co_names if isinstance(vars(kind).get(x), staticmethod)):
                    self.readers[kind, static] = f"{name}.{static}", _Variable(kind, static)
        if not is_users:
            self._note_method(frame, is_settled)

    def note_settled_call(self, frame: Any, by_the_model: bool) -> None:
        """For code of Python's or PyTorch's that the model calls, or that such code calls in turn."""
        code = frame.f_code
        if code not in _CLASS_CHECKS and (key := (code, _class_of(frame))) not in self._settled:
            self._settled.add(key)
            self.note_code(frame)
        if code is torch.distributions.kl_divergence.__code__:
            self.readers["kl"] = "what register_kl has registered", compat.kl_registrations
        elif by_the_model and code in _CLASS_CHECKS:
            base, asked = (frame.f_locals[name] for name in code.co_varnames[:2])
            kind = type(asked) if code is _CLASS_CHECKS[0] else asked
            self.readers[id(base), id(kind)] = f"what is a {base.__name__}", partial(issubclass, kind, base)
        elif by_the_model:
            self._note_process_group(frame)

    def _note_method(self, frame: Any, is_settled: bool) -> None:
        """Each name that its class has for it, and what a method of Python's or PyTorch's takes of `self`."""
        if kind := _class_of(frame):
            code, stored = frame.f_code, {k: v for base in kind.__mro__[::-1] for k, v in vars(base).items()}
            taken = {x[1] for x in _dotted_names(code, "LOAD_FAST") if is_settled and x[0] in _OWN and x[1:]}
            for name, value in stored.items():
                is_this = type(value) is types.FunctionType and value.__code__ is code
                if is_this or name == code.co_name or name in taken:
                    self.readers[kind, name] = f"{kind.__name__}.{name}", _Variable(kind, name)

    def note_table(self, scope: dict[str, Any], name: str) -> None:
        """A variable that is too large or too deep to walk is compared by its content."""
        self.readers[id(scope), name] = f"{scope.get('__name__')}.{name}", partial(_table, scope, name)

    def _note_process_group(self, frame: Any) -> None:
        """A loss may be divided by the world size, once there is one."""
        is_asked = frame.f_code.co_name in ("is_initialized", "get_rank", "get_world_size")
        if is_asked and frame.f_globals.get("__name__", "").startswith("torch.distributed"):
            self.readers["process group"] = "the process group", _process_group

    def note_builtin(self, called: Any, frame: Any) -> None:
        name = getattr(called, "__name__", "")
        if name == "scaled_dot_product_attention":
            self.readers.update({x: (x, getattr(torch.backends.cuda, x)) for x in _ATTENTION})
        elif isinstance(getattr(called, "__self__", None), torch.Tensor):
            # Assigning to `Tensor.sin` hides the method of its C base, and so adds an entry.
            self.readers[torch.Tensor] = "a method of Tensor", vars(torch.Tensor).__len__
        elif called is torch.get_num_threads:
            self.readers[name] = "the number of threads", called
        elif name.startswith("_get_") and frame.f_code.co_filename.startswith(_SWITCHES):
            self.readers[name] = name.removeprefix("_get_"), called

    def note_variable(self, lookup: Any) -> None:
        """Those that Python and PyTorch read for themselves are left out."""
        name, frame = lookup.f_locals["key"], lookup
        while frame.f_globals.get("__name__") in ("os", "collections.abc"):
            frame = frame.f_back
        if type(name) is str and not scopes.is_settled(frame.f_globals.get("__name__")):
            read = partial(vars(os.environ)["_data"].get, os.environ.encodekey(name))
            self.readers["environ", name] = f"the environment variable {name}", read


def _is_bookkeeping(code: types.CodeType, scope: dict[str, Any], name: str) -> bool:
    """Of Python's and PyTorch's variables: a count that the code keeps, or whether the profiler is on."""
    return name in mentioned_names(code, "STORE_GLOBAL") or "profiler" in scope.get("__name__", "")


def _class_of(frame: Any) -> type | None:
    first = frame.f_code.co_varnames[: frame.f_code.co_argcount][:1]
    if first == ("cls",) and isinstance(kind := frame.f_locals.get("cls"), type):
        return kind
    return type(frame.f_locals.get("self")) if first == ("self",) else None


def _process_group() -> str:
    return f"{dist.get_rank()} of {dist.get_world_size()}" if dist.is_initialized() else ""


def _may_change(value: Any) -> bool:
    is_holder = isinstance(value, (*holders.CONTAINERS, torch.Tensor))
    return is_holder or (not callable(value) and _has_settings(cast(Any, type(value))))


def _table(scope: dict[str, Any], name: str) -> bytes:
    return marshal.dumps(_content(scope.get(name), _DEPTH_OF_A_TABLE), 2)


def _content(value: Any, depth: int) -> Any:
    """Plain data that differs once this has changed. What Python or PyTorch defines is known by identity."""
    try:
        # Later versions of the format depend on how many references an object has.
        return marshal.dumps(value, 2)
    except ValueError:
        pass
    if isinstance(value, torch.Tensor):
        return id(value), compat.versions([value])
    if isinstance(value, dict):
        parts: Any = [list(value), *value.values()]
    elif isinstance(value, (list, tuple, set, deque)):
        parts = value
    else:
        parts = [getattr(value, "__dict__", None)] if _has_settings(cast(Any, type(value))) else ()
    return [id(x) if callable(x) else _content(x, depth - 1) for x in parts] if depth and parts else id(value)


@cache
def _has_settings(kind: type) -> bool:
    is_record = issubclass(kind, types.SimpleNamespace | Namespace)
    return is_record or not (kind is types.ModuleType or scopes.is_settled(kind.__module__))


def bindings(code: types.CodeType, globals_: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """The variables that code names, each with the module's namespace that holds it."""
    for first, *rest in _dotted_names(code):
        scope, name = globals_, first
        if name not in scope:
            if name in vars(builtins):
                yield vars(builtins), name
            continue
        for attribute in rest:
            if isinstance(scope.get(name), types.ModuleType):
                scope, name = vars(scope[name]), attribute
        if name in scope:
            yield scope, name
