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
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist

from gradgauge.base import compat
from gradgauge.base.objects import holders, scopes
from gradgauge.base.objects.twins import original_scope

Reader = Callable[[], Any]
_PLAIN = (bool, int, float, str, type(None))
_SWITCHES = tuple(str(Path(torch.__file__).with_name(name)) for name in ("backends", "__init__.py"))
_DISTRIBUTIONS = str(Path(torch.distributions.__file__).parent)
_CLASS_CHECKS = (ABCMeta.__instancecheck__.__code__, ABCMeta.__subclasscheck__.__code__)
_ATTENTION = [f"{kernel}_sdp_enabled" for kernel in ("flash", "math", "mem_efficient", "cudnn")]
_DEPTH_OF_A_TABLE = 6
ENVIRONMENT_LOOKUP = type(os.environ).__getitem__.__code__


class AmbientGuard:
    def __init__(self, readers: dict[Any, tuple[str, Reader]]) -> None:
        self._names, self._readers, self._held = [], [], []
        for name, read in readers.values():
            with suppress(TypeError, RuntimeError, AttributeError):  # a getter that takes arguments
                if (
                    callable(value := read())
                    or isinstance(value, (*_PLAIN, bytes))
                    or type(value) is property
                ):
                    self._names.append(name)
                    self._readers.append(read)
                    self._held.append(value)

    def changed(self) -> str:
        """The name of something that differs now, or nothing."""
        now = [read() for read in self._readers]
        if now == self._held:
            return ""
        return next(
            name for name, *pair in zip(self._names, now, self._held, strict=True) if pair[:1] != pair[1:]
        )


@cache
def _dotted_names(code: types.CodeType) -> list[list[str]]:
    """Each global that the code loads, with the attributes that it takes of it in a row."""
    found: list[list[str]] = []
    chain: list[str] = []
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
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

    def note_code(self, frame: Any) -> None:
        """For code that runs for the first time: the functions that it names, and the method that it is."""
        code, is_users = frame.f_code, scopes.is_users(frame.f_globals)
        for scope, name in bindings(code, original_scope(frame.f_globals)):
            # The walk leaves out a library's functions, and all of Python's and PyTorch's variables.
            is_left_out = callable(scope[name]) or scopes.is_settled(scope.get("__name__"))
            if not is_left_out or scopes.is_users(scope):
                continue
            if is_users and scope[name] is sys.modules:
                self.readers["modules"] = "sys.modules", sys.modules.__len__
            elif is_users and _may_change(scope[name]):  # such as `sys.argv`
                self.note_table(scope, name)
            else:
                self.readers[id(scope), name] = f"{scope.get('__name__')}.{name}", partial(scope.get, name)
        if not is_users:
            self._note_class_attribute(frame, code.co_name)

    def note_settled_call(self, frame: Any, by_the_model: bool) -> None:
        """For code of Python's or PyTorch's. What that calls in turn is followed only in distributions."""
        code = frame.f_code
        if code.co_filename.startswith(_DISTRIBUTIONS):
            self.note_code(frame)
            if compat.VALIDATION_SWITCH in code.co_names:
                self._note_class_attribute(frame, compat.VALIDATION_SWITCH)
            if code is torch.distributions.kl_divergence.__code__:
                self.readers["kl"] = "what register_kl has registered", compat.kl_registrations
        elif by_the_model and code in _CLASS_CHECKS:
            base, asked = (frame.f_locals[name] for name in code.co_varnames[:2])
            kind = type(asked) if code is _CLASS_CHECKS[0] else asked
            self.readers[id(base), id(kind)] = f"what is a {base.__name__}", partial(issubclass, kind, base)
        elif by_the_model:
            self._note_class_attribute(frame, code.co_name)
            self._note_process_group(frame)

    def _note_class_attribute(self, frame: Any, name: str) -> None:
        if frame.f_code.co_varnames[: frame.f_code.co_argcount][:1] == ("self",):
            kind = type(frame.f_locals.get("self"))
            self.readers[kind, name] = f"{kind.__name__}.{name}", partial(getattr, kind, name, None)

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
