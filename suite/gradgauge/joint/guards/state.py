"""The function's own state, and a fast test that it is as it was."""

import ctypes
import gc
import types
from functools import lru_cache, partial
from itertools import chain, repeat
from typing import Any

import torch

from gradgauge.base import compat
from gradgauge.base.objects import holders
from gradgauge.base.objects.holders import Absent, ClassFields, Fields, Polled
from gradgauge.base.objects.snapshot import Slot, Snapshot
from gradgauge.base.objects.swapping import differ, put

_POINTER = ctypes.sizeof(ctypes.c_void_p)
_ITEMS = list.__basicsize__ - 2 * _POINTER  # a list ends in the address of its items, and its capacity
# A module fills these tables only together with that of the hooks themselves.
_HOOK_OPTIONS = [
    (f"_forward_{table}",) for table in ("hooks_with_kwargs", "hooks_always_called", "pre_hooks_with_kwargs")
]
_pointer_at = ctypes.c_size_t.from_address


@lru_cache(maxsize=1024)
def _pointers_at(count: int) -> Any:
    return (ctypes.c_char * (count * _POINTER)).from_address


def _identities(things: list[Any]) -> bytes:
    """The ids of a list's items, in one read: `is` on each would double a small model's overhead."""
    return _pointers_at(len(things))(_pointer_at(id(things) + _ITEMS).value).raw


class StateGuard:
    """Compares by identity, in loops that run in C. A false alarm costs only a new snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._sized: list[Any] = []
        self._empty: list[Any] = []
        self._views: list[Any] = []
        self._plain: list[Any] = []
        self._keys: tuple[list[Any], list[str]] = ([], [])
        self._attributes: tuple[list[Any], list[str]] = ([], [])
        self._polled = [(h, holders.items(h)) for h in snapshot.holders if isinstance(h, Polled)]
        modules = {id(vars(thing)) for thing in snapshot.objects if isinstance(thing, torch.nn.Module)}
        self._slots = [slot for slot in snapshot.slots if not slot.inner]
        self._with_slots = list({id(slot.holder): slot.holder for slot in self._slots}.values())
        paths = zip(snapshot.holders, snapshot.holder_paths, strict=True)
        for holder in (*(x for x, path in paths if path[-1:] not in _HOOK_OPTIONS), *snapshot.watched):
            if any(holder is other for other in self._with_slots):
                self._sized += [] if isinstance(holder, Fields) else [holder]
                self._views += [holder.keys()] if isinstance(holder, dict) else []
            elif isinstance(holder, ClassFields):
                self._add(vars(holder.owner), with_keys=False)
            elif not isinstance(holder, Fields):
                self._add(holder, with_keys=id(holder) not in modules)
            elif not isinstance(holder, Polled):
                owners, names = self._keys if type(holder.owner) is dict else self._attributes
                owners += [holder.owner] * len(holder.names)
                names += holder.names
        for thing in snapshot.instances:  # its class, or its whole `__dict__`, may be replaced
            if {*map(id, gc.get_referents(thing))} == {id(type(thing)), id(vars(thing))}:
                self._plain.append(thing)
            else:
                self._attributes[0].extend((thing, thing))
                self._attributes[1].extend(("__class__", "__dict__"))
        self._lengths = list(map(len, self._sized))
        self._referents = partial(gc.get_referents, *self._plain)
        try:
            self._places = list(map(self._place_of, self._slots))
            self._held = self._now()  # kept, so that no id is used again
            self._identities: bytes | None = _identities(self._held)
        except ValueError:  # an empty cell
            self._identities = None
        self._arrays = [(array, (array.shape, array.dtype, array.tobytes())) for array in snapshot.arrays]
        self._tensors = snapshot.tensors
        self._wrapped = any(len(compat.layers(tensor)) > 1 for tensor in snapshot.tensors)
        self._tensors_unchanged = None if self._wrapped else compat.unchanged_test(snapshot.tensors)

    def _add(self, holder: Any, with_keys: bool) -> None:
        (self._sized if holder else self._empty).append(holder)
        if not holder:
            return
        if isinstance(holder, dict | types.MappingProxyType):
            self._views += [holder.keys()] if with_keys else []
            # The collector reads many dicts in one call, but it need not report every value.
            if _identities(gc.get_referents(holder)) == _identities([*holder.values()]):
                self._plain.append(holder)
            else:
                self._views.append(holder.values())
        else:
            self._views.append(holder)

    def _place_of(self, slot: Slot) -> int:
        """Where `_now` has this slot's value, counted from its end."""
        marker = object()
        held = (
            put(holders.items(holder), slot, marker) if holder is slot.holder else holders.items(holder)
            for holder in self._with_slots
        )
        marks = [value is marker for _, value in chain(*held)]
        return marks.index(True) - len(marks)

    def _same_but_slots(self, now: list[Any]) -> bool:
        """If so, the slots get their new values."""
        if len(masked := list(now)) != len(self._held):
            return False
        for place in self._places:
            if type(now[place]) is not type(self._held[place]):
                return False
            masked[place] = self._held[place]
        if _identities(masked) != self._identities:
            return False
        for slot, place in zip(self._slots, self._places, strict=True):
            slot.value = now[place]
        return True

    def _now(self) -> list[Any]:
        found = self._referents()
        found += chain(*self._views)
        if self._keys[0]:
            found += map(dict.get, *self._keys, repeat(Absent))
        if self._attributes[0]:
            found += map(getattr, *self._attributes, repeat(Absent))
        for holder in self._with_slots:
            found += [value for _, value in holders.items(holder)]
        return found

    def same_objects(self) -> bool:
        if self._identities is None or any(self._empty) or list(map(len, self._sized)) != self._lengths:
            return False
        now = self._now()
        if not (self._same_but_slots(now) if self._slots else _identities(now) == self._identities):
            return False
        if self._polled and any(differ(holders.items(holder), held) for holder, held in self._polled):
            return False
        return not self._arrays or all((x.shape, x.dtype, x.tobytes()) == held for x, held in self._arrays)

    def same_tensors(self) -> bool:
        """Whether they keep their sizes, dtypes, devices and `requires_grad`."""
        return self._tensors_unchanged is not None and self._tensors_unchanged(*self._tensors)
