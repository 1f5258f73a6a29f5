"""The Python side of a call: what it returns and what it stores, with gaps for the tensors."""

import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import numpy as np
from torch import Tensor

from gradgauge.engines.symbols import SYMBOLIC, Sizes, at, frozen
from gradgauge.joint.ir.lines import refusal
from gradgauge.objects import holders
from gradgauge.objects.walk import ATOMS, is_opaque


@dataclass
class Filling:
    """What one call fills the gaps with. `objects` are the state's, then the arguments'."""

    outputs: Sequence[Tensor]
    objects: tuple[Sequence[Any], Sequence[Any]]
    sizes: Sizes
    made: dict[int, Any] = field(default_factory=dict)


class Template:
    def fill(self, call: Filling) -> Any:
        raise NotImplementedError


Entries = tuple[tuple[Template, Template], ...]


def filled(entries: Entries, call: Filling) -> holders.Items:
    return [(key.fill(call), value.fill(call)) for key, value in entries]


@dataclass(frozen=True)
class Plain(Template):
    value: Any

    def fill(self, call: Filling) -> Any:
        return at(call.sizes, self.value)


@dataclass(frozen=True)
class Known(Template):
    """An object that was there before the call."""

    snapshot: int
    place: int

    def fill(self, call: Filling) -> Any:
        return call.objects[self.snapshot][self.place]


@dataclass(frozen=True)
class GraphOutput(Template):
    """A tensor that the graph computes, or the Python number in it."""

    place: int
    as_number: bool = False

    def fill(self, call: Filling) -> Any:
        return call.outputs[self.place].item() if self.as_number else call.outputs[self.place]


@dataclass(frozen=True)
class Tuple(Template):
    """A tuple of any kind, or a weak reference to its one part."""

    kind: type
    parts: tuple[Template, ...]

    def fill(self, call: Filling) -> Any:
        parts = [part.fill(call) for part in self.parts]
        return weakref.ref(*parts) if self.kind is weakref.ref else holders.rebuilt_tuple(self.kind, parts)


@dataclass(frozen=True)
class Fresh(Template):
    """A container or object that the call made. `base` is the built-in type that allocates it."""

    number: int
    kind: Any
    base: Any
    base_arguments: tuple[Any, ...]
    contents: tuple[Entries, ...]

    def fill(self, call: Filling) -> Any:
        if self.kind is dict:
            thing = call.made[self.number] = {}
            thing.update(filled(self.contents[0], call))
            return thing
        thing = call.made[self.number] = self.base.__new__(self.kind)
        if self.base_arguments:
            self.base.__init__(thing, *self.base_arguments)
        for holder, entries in zip(holders.holders_of(thing), self.contents, strict=True):
            holders.assign(holder, filled(entries, call))
        return thing


@dataclass(frozen=True)
class Again(Template):
    """A `Fresh` object, met a second time."""

    number: int

    def fill(self, call: Filling) -> Any:
        return call.made[self.number]


def parts_of(template: Any) -> Iterator[Template]:
    """Every template within a template, or within any dataclass or tuple of them."""
    if isinstance(template, Template):
        yield template
    if is_dataclass(template) and not isinstance(template, Plain | type):
        template = tuple(vars(template).values())
    for part in template if type(template) is tuple else ():
        yield from parts_of(part)


class TemplateBuilder:
    """Makes templates, and collects their tensors in `outputs`."""

    def __init__(self, known: dict[int, Known], numbers: dict[int, Tensor]) -> None:
        self.outputs: list[Tensor] = []
        self._met: dict[int, Template] = dict(known)
        self._numbers = numbers
        self._kept: list[Any] = []

    def entries(self, holder: Any) -> Entries:
        return tuple((self.template_of(key), self.template_of(value)) for key, value in holders.items(holder))

    def template_of(self, thing: Any) -> Template:
        kind: Any = type(thing)
        if id(thing) in self._met:
            return self._met[id(thing)]
        if isinstance(thing, Tensor):
            self._met[id(thing)] = GraphOutput(len(self.outputs), id(thing) in self._numbers)
            self.outputs.append(thing)
            return self._met[id(thing)]
        if isinstance(thing, tuple | frozenset):
            return Tuple(kind, tuple(map(self.template_of, holders.tuple_parts(thing))))
        if kind is weakref.ref:
            return Plain(thing) if thing() is None else Tuple(kind, (self.template_of(thing()),))
        if kind in ATOMS or isinstance(thing, (*SYMBOLIC, np.generic)):
            return Plain(frozen(thing))
        closes = isinstance(thing, types.MethodType) or getattr(thing, "__closure__", None)
        if (is_opaque(kind) or kind is types.FunctionType) and not (closes or isinstance(thing, np.ndarray)):
            return Plain(thing)
        return self._fresh(thing)

    def _fresh(self, thing: Any) -> Fresh:
        kind, number = type(thing), len(self._kept)
        bases = (OrderedDict, defaultdict, *holders.CONTAINERS, types.SimpleNamespace, object)
        base: Any = next(base for base in bases if isinstance(thing, base))
        try:
            base.__new__(kind)
        except TypeError:
            cause = (
                f"the function returns or stores a {kind.__name__}, which cannot be made anew for each call"
            )
            raise refusal(cause, "Return tensors, numbers, containers or plain objects") from None
        arguments = {"defaultdict": lambda: (thing.default_factory,), "deque": lambda: ((), thing.maxlen)}
        self._kept.append(thing)
        self._met[id(thing)] = Again(number)
        contents = tuple(map(self.entries, holders.holders_of(thing)))
        return Fresh(number, kind, base, arguments.get(base.__name__, tuple)(), contents)
