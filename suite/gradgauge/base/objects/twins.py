"""A twin of each object that a call can reach, on which it runs unseen by other threads.

Swapping a weight or a global for a moment is not safe beside another thread, whose gradient or write would
go to the stand-in. Twins share their tensors and their classes with the originals, and nothing else.
"""

import array
import copy
import functools
import gc
import threading
import types
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects import holders, scopes, walk
from gradgauge.base.objects.holders import Absent, ClassFields, Fields
from gradgauge.base.objects.introspection import mentioned_names
from gradgauge.base.objects.snapshot import GENERATORS, Snapshot
from gradgauge.base.objects.swapping import differ
from gradgauge.base.objects.threads import PerThread, PerThreadProperty
from gradgauge.errors import Unfit

_ORIGINAL = "__original_globals__"
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.CodeType, type)


def original_scope(scope: dict[str, Any]) -> dict[str, Any]:
    return scope.get(_ORIGINAL, scope)


def _is_a_librarys_scope(holder: Any) -> bool:
    return isinstance(holder, Fields) and type(holder.owner) is dict and not scopes.is_users(holder.owner)


def _is_generated(function: types.FunctionType) -> bool:
    """The methods that Python writes for a named tuple or a dataclass read only their defaults."""
    names = function.__globals__.get("__name__", ""), getattr(function.__code__, "co_qualname", "")
    return any(name.startswith(("namedtuple_", "__create_fn__")) for name in names)


def _owner(holder: Any) -> int:
    return id(holder.owner if isinstance(holder, Fields) else holder)


class Twins:
    """Raises `Unfit` for what cannot have a twin.

    Attributes:
        attributes: The classes' own, which hold twins while they are `threads.installed`.
        originals: By the id of its twin, each object that has one.
    """

    def __init__(self, *snapshots: Snapshot) -> None:
        self.attributes: list[PerThread] = []
        self.originals: dict[int, Any] = {}
        self._made: dict[int, Any] = {}
        self._stateful: set[types.CodeType] = set()
        self._assigned: set[str] = set()
        every = [holder for found in snapshots for holder in found.holders]
        self._holding = set(map(_owner, every))
        self._slots = {
            (id(x.holder.owner), x.key) for s in snapshots for x in s.slots if type(x.holder) is Fields
        }
        self._found = {id(thing) for found in snapshots for thing in found.objects}
        self._found -= {id(thing) for found in snapshots for thing, _ in found.unguarded}
        shared = list(filter(_is_a_librarys_scope, every))  # its code would not see a twin of a setting
        settings = [value for holder in shared for value in holder.values() if not callable(value)]
        self._found -= set(map(id, settings))
        shared += [place for value in settings for place in holders.holders_of(value)]
        owners = set(map(_owner, shared))
        self._shared = {id(x): (x, dict(holders.items(x))) for x in every if _owner(x) in owners}
        for found in snapshots:
            for thing in found.objects:
                self.of(thing)
        self._holders = {id(holder): self._holder(holder) for holder in every}

    def snapshot(self, found: Snapshot) -> Snapshot:
        """What a walk of the twins would find, in the same order."""
        twin = copy.copy(found)
        twin.root = self.of(found.root)
        twin.holders = [self._holders[id(holder)] for holder in found.holders]
        twin.slots = [replace(x, holder=self._holders[id(x.holder)]) for x in found.slots]
        for name in ("objects", "arrays", "generators"):
            setattr(twin, name, list(map(self.of, getattr(found, name))))
        return twin

    def require_shared_state_alike(self) -> None:
        """A library reads its own globals, so they can neither hold a stand-in nor be put back."""
        for holder, twin in self._shared.values():
            for key, value in holders.items(holder):
                if differ([(key, value)], [(key, twin.get(key, Absent))]):
                    raise Unfit(f"another thread is running, and shares a library's variable {key!r}")

    def known(self, thing: Any) -> Any:
        """The twin of a module's globals or of a tensor's attributes, if they have one."""
        return self._made.get(id(thing), thing)

    def is_bypassed_by(self, frame: types.FrameType) -> bool:
        """Whether this is an original at work on the shared state, as one that a registry calls would be."""
        return frame.f_code in self._stateful and _ORIGINAL not in frame.f_globals

    def of(self, thing: Any) -> Any:
        if id(thing) in self._made:
            return self._made[id(thing)]
        if isinstance(thing, tuple | frozenset) and type(thing) not in walk.ATOMS:
            olds = holders.tuple_parts(thing)
            parts = list(map(self.of, olds))
            is_same = all(new is old for new, old in zip(parts, olds, strict=True))
            return thing if is_same else holders.rebuilt_tuple(type(thing), parts)
        if id(thing) not in self._found or isinstance(thing, Tensor | type | int | float | str | bytes):
            return thing
        if isinstance(thing, types.FunctionType):
            return self._function(thing)
        if isinstance(thing, types.ModuleType):
            return self._module(vars(thing), thing) if scopes.is_users(thing) else thing
        if isinstance(thing, (np.ndarray, bytearray, array.array, *GENERATORS)):
            return self._values(thing)
        if walk.parts(thing) is not None:
            return self._noted(thing, self._rebuilt(thing))
        return self._instance(thing)

    def _noted(self, thing: Any, twin: Any) -> Any:
        self._made[id(thing)] = twin
        self.originals.setdefault(id(twin), thing)
        return twin

    def _values(self, thing: Any) -> Any:
        twin = self._noted(thing, copy.copy(thing) if isinstance(thing, np.ndarray) else copy.deepcopy(thing))
        for place in range(thing.size) if isinstance(thing, np.ndarray) and thing.dtype == object else ():
            twin.flat[place] = self.of(thing.flat[place])
        return twin

    def _rebuilt(self, thing: Any) -> Any:
        if isinstance(thing, walk.Wrapper):
            return self.of(thing.__wrapped__)
        if isinstance(thing, types.MethodType):
            return types.MethodType(self.of(thing.__func__), self.of(thing.__self__))
        if isinstance(thing, types.BuiltinMethodType | types.MethodWrapperType):
            owner = self.of(thing.__self__)
            return thing if owner is thing.__self__ else getattr(owner, thing.__name__)
        if isinstance(thing, functools.partial):
            twin: Any = copy.copy(thing)
            twin.__setstate__(self.of((thing.func, thing.args, thing.keywords, vars(thing))))
            return twin
        if isinstance(thing, staticmethod | classmethod):
            return type(thing)(self.of(thing.__func__))
        if isinstance(thing, property):
            return thing.getter(self.of(thing.fget))
        if isinstance(thing, types.MappingProxyType):
            return types.MappingProxyType(self.of(gc.get_referents(thing)[0]))
        if isinstance(thing, slice):
            return slice(*self.of((thing.start, thing.stop, thing.step)))
        return thing if self.of(thing()) is thing() else weakref.ref(self.of(thing()))

    def _instance(self, thing: Any) -> Any:
        if isinstance(thing, threading.local):
            self._made[id(vars(thing))] = vars(thing)
            return thing
        held = holders.holders_of(thing)
        if not any(_owner(x) in self._holding for x in held):
            return thing
        try:
            twin = self._noted(thing, holders.allocated(type(thing), *holders.allocation(thing)))
        except TypeError:
            raise Unfit(f"another thread is running, and a {type(thing).__name__} cannot be copied") from None
        pairs = list(zip(held, holders.holders_of(twin), strict=True))
        self._made.update({id(old): new for old, new in pairs if not isinstance(old, Fields)})
        if isinstance(thing, compat.RecursiveScriptModule):
            self._script(thing)
        for old, new in pairs:
            holders.assign(new, self._items(old))
        return twin

    def _script(self, module: Any) -> None:
        """Its Python side refers to the C++ side, of which a copy is made for all submodules at once."""
        if id(module._c) in self._made:
            return
        duplicate = copy.deepcopy(module)
        for old, new in zip(module.modules(), duplicate.modules(), strict=True):
            compat.fetch_script_methods(new)
            self._noted(old._c, new._c)
            for name in ("_parameters", "_buffers", "_modules"):
                self._noted(vars(old)[name]._c, vars(new)[name]._c)
            for name, method in vars(old).items():
                if isinstance(method, compat.ScriptMethod):
                    self._noted(method, getattr(new, name))

    def _items(self, holder: Any) -> Iterator[tuple[Any, Any]]:
        return ((self.of(key), self.of(value)) for key, value in holders.items(holder))

    def _module(self, scope: dict[str, Any], module: Any = None) -> types.ModuleType:
        """Names that no code of the call mentions keep their values."""
        if id(scope) not in self._made:
            twin = types.ModuleType("")
            vars(twin).update(scope, **{_ORIGINAL: scope})
            self._made[id(scope)], self._made[id(vars(twin))] = vars(twin), twin
        twin = self._made[id(self._made[id(scope)])]
        return self._noted(module, twin) if module else twin

    def _function(self, function: types.FunctionType) -> Any:
        code, scope = function.__code__, function.__globals__
        if scopes.is_users(function):
            self._assigned.update(mentioned_names(code, "STORE_ATTR"))
            if not _is_generated(function) and any(map(self._has_state, scopes.of_function(function))):
                self._stateful.add(code)
            if scopes.imports_users_module(code):  # which would give it the original
                self._stateful.add(code)
                return function
            scope = vars(self._module(scope))
        elif not function.__closure__:
            return function
        cells = [
            self._made.get(id(x)) or self._noted(x, types.CellType()) for x in function.__closure__ or ()
        ]
        twin = self._noted(function, types.FunctionType(code, scope, function.__name__, None, tuple(cells)))
        twin.__qualname__, twin.__module__ = function.__qualname__, function.__module__
        twin.__defaults__, twin.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        self._made[id(vars(function))] = vars(twin)
        vars(twin).update(self._items(vars(function)))
        return twin

    def _has_state(self, holder: Any) -> bool:
        owner = id(getattr(holder, "owner", None))
        return any(
            (owner, name) in self._slots
            or not (type(value) in walk.ATOMS or isinstance(value, (*_CODE, types.ModuleType)))
            for name, value in holders.items(holder)
            if name != "__defaults__" or not all(type(x) in walk.ATOMS for x in value or ())
        )

    def _holder(self, holder: Any) -> Any:
        if id(holder) in self._shared:
            return self._shared[id(holder)][1]
        if not isinstance(holder, Fields):
            if id(holder) not in self._made:  # such as a tensor's attributes
                self._made[id(holder)] = twin = copy.copy(holder)
                holders.assign(twin, self._items(holder))
            return self._made[id(holder)]
        if isinstance(holder, ClassFields):
            for name, value in holders.items(holder):
                if value is not Absent and not isinstance(value, types.MemberDescriptorType):
                    kind = PerThreadProperty if hasattr(type(value), "__set__") else PerThread
                    self.attributes.append(kind(holder.owner, name, self.of(value), name in self._assigned))
            return holder
        twin = type(holder)(self.known(holder.owner), holder.names)
        if twin.owner is not holder.owner:
            holders.assign(twin, self._items(holder))
        return twin
