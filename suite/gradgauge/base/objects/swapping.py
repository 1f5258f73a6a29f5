"""Putting other values into the places that a snapshot found, and taking them out again."""

import functools
import operator
import types
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import Tensor

from gradgauge.base.objects import holders
from gradgauge.base.objects.holders import Items
from gradgauge.base.objects.snapshot import Slot, token
from gradgauge.base.objects.walk import ATOMS

_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_AS_THEY_ARE = frozenset({*ATOMS, *holders.CONTAINERS, OrderedDict})


def _replaced(thing: Any, stand_ins: dict[int, Any]) -> Any:
    if id(thing) in stand_ins:
        return stand_ins[id(thing)]
    if type(thing) in _AS_THEY_ARE:
        return thing
    if type(thing) in _METHODS and id(thing.__self__) in stand_ins and not isinstance(thing.__self__, Tensor):
        return stand_ins[id(thing.__self__)]  # such a stand-in notices any use, a call too
    if isinstance(thing, tuple | frozenset):
        olds = holders.tuple_parts(thing)
        parts = [_replaced(part, stand_ins) for part in olds]
        if any(new is not old for new, old in zip(parts, olds, strict=True)):
            return holders.rebuilt_tuple(type(thing), parts)
    elif type(thing) is weakref.ref and id(thing()) in stand_ins:
        return weakref.ref(stand_ins[id(thing())])
    elif type(thing) is functools.partial:
        bound = thing.func, *thing.args
        if (new := _replaced(bound, stand_ins)) is not bound:
            return functools.partial(*new, **{k: _replaced(v, stand_ins) for k, v in thing.keywords.items()})
    return thing


def with_stand_ins(places: Sequence[Any], stand_ins: dict[int, Any]) -> list[Items]:
    """What each holder would hold with the objects that have a stand-in, by id, replaced."""
    return [
        held and [(_replaced(key, stand_ins), _replaced(value, stand_ins)) for key, value in held]
        for held in map(holders.items, places)
    ]


def put(held: Items, slot: Slot, new: Any) -> Items:
    """A holder's items, with another value in one of its slots."""

    def within(value: Any, inner: Sequence[int]) -> Any:
        if not inner:
            return new
        parts = holders.tuple_parts(value)
        parts[inner[0]] = within(parts[inner[0]], inner[1:])
        return holders.rebuilt_tuple(type(value), parts)

    def is_the_slot(key: Any) -> bool:
        return key is slot.key or (type(key) in ATOMS and token(key) == token(slot.key))

    return [(key, within(value, slot.inner) if is_the_slot(key) else value) for key, value in held]


def _same(this: Any, that: Any) -> bool:
    if this is that or type(this) is not type(that):
        return this is that
    if issubclass(type(this), tuple):
        mine, theirs = holders.tuple_parts(this), holders.tuple_parts(that)
        return len(mine) == len(theirs) and all(map(_same, mine, theirs))
    return type(this) in ATOMS and token(this) == token(that)


def differ(these: Items, those: Items) -> bool:
    if not these or len(these) != len(those):
        return len(these) != len(those)
    if all(map(operator.is_, chain(*these), chain(*those))):
        return False
    return not all(map(_same, chain(*these), chain(*those)))


@contextmanager
def showing(places: Sequence[Any], contents: Sequence[Items]) -> Iterator[None]:
    """Fill the holders for a while, then put back what they held, whatever happened to them."""

    def fill(wanted: Sequence[Items]) -> None:
        for holder, held in zip(places, wanted, strict=True):
            if (held or holder) and differ(holders.items(holder), held):
                holders.assign(holder, held)

    before = list(map(holders.items, places))
    try:
        fill(contents)
        yield
    finally:
        fill(before)
