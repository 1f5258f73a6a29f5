"""The places where Python keeps values, behind one way to read and to write them."""

import types
from array import array
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from gradgauge.base.objects.threads import own_attributes

Items = list[tuple[Any, Any]]
CONTAINERS = (dict, list, deque, set)


class Absent:
    """Stands where a name is not bound."""


@dataclass(frozen=True, eq=False)
class Fields:
    """Some attributes of an object, or some keys of a namespace."""

    owner: Any
    names: Sequence[str]

    def values(self) -> list[Any]:
        if type(self.owner) is dict:
            return [self.owner.get(name, Absent) for name in self.names]
        try:
            return [getattr(self.owner, name, Absent) for name in self.names]
        except ValueError:  # an empty cell
            return [Absent]

    def set(self, name: str, value: Any) -> None:
        if type(self.owner) is dict:
            self.owner.pop(name, None) if value is Absent else self.owner.update({name: value})
        elif value is Absent:
            with suppress(AttributeError, ValueError):
                delattr(self.owner, name)
        elif isinstance(vars(type(self.owner)).get(name), types.MemberDescriptorType):
            object.__setattr__(self.owner, name, value)  # past a frozen dataclass's guard
        else:
            setattr(self.owner, name, value)


class ClassFields(Fields):
    """Attributes of a class, as it stores them: descriptors stay unbound."""

    def values(self) -> list[Any]:
        stored, own = vars(self.owner), own_attributes()
        return [
            own[self.owner, name].own if (self.owner, name) in own else stored.get(name, Absent)
            for name in self.names
        ]

    def set(self, name: str, value: Any) -> None:
        if attribute := own_attributes().get((self.owner, name)):
            attribute.own = value
        else:
            super().set(name, value)


class Polled(Fields):
    """Values that come back as new objects each time, so that only equality shows them unchanged."""


class Reading(Polled):
    """The content of a context variable or of a buffer of bytes."""

    def values(self) -> list[Any]:
        return [self.owner.get(Absent) if isinstance(self.owner, ContextVar) else bytes(self.owner)]

    def set(self, name: str, value: Any) -> None:
        if not isinstance(self.owner, ContextVar):
            self.owner[:] = value if isinstance(self.owner, bytearray) else array(self.owner.typecode, value)
        elif value is not Absent:
            self.owner.set(value)


class _ListCopy(tuple[Any, ...]):
    pass


class _DictCopy(tuple[Any, ...]):
    pass


def _as_tuples(value: Any) -> Any:
    if type(value) is dict:
        return _DictCopy(map(_as_tuples, value.items()))
    kinds: dict[type, Any] = {list: _ListCopy, tuple: tuple}
    return kinds[type(value)](map(_as_tuples, value)) if type(value) in kinds else value


def _as_given(value: Any) -> Any:
    kinds: dict[type, Any] = {_ListCopy: list, _DictCopy: dict, tuple: tuple}
    return kinds[type(value)](map(_as_given, value)) if type(value) in kinds else value


class ScriptFields(Polled):
    """Attributes that a TorchScript module keeps in C++. Lists and dicts come as copies, so as tuples."""

    def values(self) -> list[Any]:
        return [_as_tuples(self.owner.getattr(name)) for name in self.names]

    def set(self, name: str, value: Any) -> None:
        self.owner.setattr(name, _as_given(value))


def _base(holder: Any) -> Any:
    """The built-in type to go through: a subclass may refuse or redirect changes."""
    return next(kind for kind in (OrderedDict, *CONTAINERS) if isinstance(holder, kind))


def items(holder: Any) -> Items:
    kind = type(holder)
    if kind is OrderedDict or kind is dict:  # most holders, and most of those are a module's empty hooks
        return [*holder.items()] if holder else []
    if kind is list or kind is set:
        return [*enumerate(holder)]
    if isinstance(holder, Fields):
        return list(zip(holder.names, holder.values(), strict=True))
    base = _base(holder)
    return list(base.items(holder) if isinstance(holder, dict) else enumerate(base.__iter__(holder)))


def assign(holder: Any, new: Iterable[tuple[Any, Any]]) -> None:
    if isinstance(holder, Fields):
        for (name, value), old in zip(new, holder.values(), strict=True):
            if value is not old:
                holder.set(name, value)
        return
    base = _base(holder)
    base.clear(holder)
    if isinstance(holder, dict):
        for key, value in new:
            base.__setitem__(holder, key, value)
    else:
        (base.update if base is set else base.extend)(holder, [value for _, value in new])


def update(holder: Any, old: Items, new: Items) -> None:
    """As `assign`, but an entry that is as in `old` is not written: another thread may have changed it."""
    keys = [key for key, _ in old]
    if not isinstance(holder, dict | Fields) or not all(map(_is_same, keys, (key for key, _ in new))):
        return assign(holder, new)
    for key in keys[len(new) :]:
        _base(holder).pop(holder, key, None)
    put = holder.set if isinstance(holder, Fields) else partial(_base(holder).__setitem__, holder)
    for place, (key, value) in enumerate(new):
        if place >= len(old) or not _is_same(value, old[place][1]):
            put(key, value)


def _is_same(this: Any, that: Any) -> bool:
    return this is that or (type(this) is type(that) and type(this) in (str, int) and this == that)


def allocation(thing: Any) -> tuple[Any, tuple[Any, ...]]:
    """The built-in type that makes an empty object like this one, and what its `__init__` must be given."""
    bases = (OrderedDict, defaultdict, *CONTAINERS, types.SimpleNamespace, object)
    base = next(base for base in bases if isinstance(thing, base))
    return base, (thing.default_factory,) if base is defaultdict else (
        (),
        thing.maxlen,
    ) if base is deque else ()


def allocated(kind: Any, base: Any, arguments: tuple[Any, ...]) -> Any:
    """Raises `TypeError` for a type that is written in C."""
    thing = base.__new__(kind)
    if arguments:
        base.__init__(thing, *arguments)
    return thing


@cache
def slots_of(kind: type) -> tuple[str, ...]:
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return tuple(
        name for some in members for name, slot in some if isinstance(slot, types.MemberDescriptorType)
    )


def holders_of(thing: Any) -> list[Any]:
    """Where an object keeps its state: in itself if it is a container, in its `__dict__`, in slots."""
    kind: Any = type(thing)
    found: list[Any] = [thing] if isinstance(thing, CONTAINERS) else []
    with suppress(AttributeError):
        found.append(object.__getattribute__(thing, "__dict__"))
    if slots := slots_of(kind):
        found.append(Fields(thing, slots))
    return found


def tuple_parts(thing: Any) -> list[Any]:
    return list(tuple.__iter__(thing) if isinstance(thing, tuple) else thing)


def rebuilt_tuple(kind: Any, parts: Sequence[Any]) -> Any:
    base: Any = tuple if issubclass(kind, tuple) else frozenset
    try:
        return base.__new__(kind, parts)
    except TypeError:  # a type written in C, such as torch.Size
        return kind(parts)
