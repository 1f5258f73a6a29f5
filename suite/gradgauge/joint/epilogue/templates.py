"""The Python side of a call: what it returns and what it stores, with gaps for the tensors."""

import functools
import itertools
import types
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
from torch import Tensor

from gradgauge.base.objects import holders
from gradgauge.base.objects.twins import original_scope
from gradgauge.base.objects.walk import ATOMS, is_opaque
from gradgauge.engines.symbols import SYMBOLIC, Sizes, at, evaluate, frozen
from gradgauge.joint.ir.lines import refusal
from gradgauge.joint.record.numbers import Number

_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)


@dataclass(slots=True)
class Filling:
    """What one call fills the gaps with. `objects` are the state's, the arguments', and those in slots."""

    outputs: list[Tensor]
    objects: tuple[Sequence[Any], ...]
    sizes: Sizes
    made: dict[int, Any]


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
class Computed(Template):
    """A number that Python computes from the changing ones."""

    source: str

    def fill(self, call: Filling) -> Any:
        return evaluate(self.source, call.sizes)


@dataclass(frozen=True)
class Called(Template):
    """What a function returns for these arguments."""

    function: Template
    arguments: tuple[Template, ...]

    def fill(self, call: Filling) -> Any:
        return self.function.fill(call)(*[argument.fill(call) for argument in self.arguments])


@dataclass(frozen=True)
class Contents:
    """Marks a value that a template holds as it is."""

    value: Any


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
        thing = call.made[self.number] = holders.allocated(self.kind, self.base, self.base_arguments)
        for holder, entries in zip(holders.holders_of(thing), self.contents, strict=True):
            holders.assign(holder, filled(entries, call))
        return thing


@dataclass(frozen=True)
class Again(Template):
    """A `Fresh` object, met a second time."""

    number: int

    def fill(self, call: Filling) -> Any:
        return call.made[self.number]


@dataclass(frozen=True)
class CallEffects:
    """What a call returns, and what it does in Python.

    Attributes:
        stores: The new contents of each holder that it changes.
        calls: Further effects, each a template for a function and its arguments.
        hooks: Each a template for a tensor and its hook, or None for `retain_grad`.
        module_calls: For modules with backward hooks, a template for the module, its inputs and its outputs.
    """

    result: Template
    stores: tuple[tuple[int, Entries], ...]
    calls: tuple[Template, ...] = ()
    hooks: tuple[Template, ...] = ()
    module_calls: tuple[Template, ...] = ()


def parts_of(template: Any) -> Iterator[Template]:
    """Every template within a template, or within any dataclass or tuple of them."""
    if isinstance(template, Template):
        yield template
    if is_dataclass(template) and not isinstance(template, Plain | type):
        template = tuple(vars(template).values())
    for part in template if type(template) is tuple else ():
        yield from parts_of(part)


def new_partial(function: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **keywords)


def new_closure(like: Any, cells: Sequence[Any], defaults: Any, keyword_defaults: Any) -> Any:
    closure = tuple(x if type(x) is types.CellType else types.CellType(x) for x in cells)
    scope = original_scope(like.__globals__)
    function = types.FunctionType(like.__code__, scope, like.__name__, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    return function


def _holds_values(function: Any) -> bool:
    return bool(function.__closure__ or function.__defaults__ or function.__kwdefaults__)


def _is_twin(function: Any) -> bool:
    scope = getattr(function, "__globals__", {})
    return original_scope(scope) is not scope


class TemplateBuilder:
    """Makes templates, and collects their tensors in `outputs`."""

    def __init__(
        self, known: dict[int, tuple[int, int]], numbers: dict[int, Tensor], cells: Mapping[int, Any]
    ) -> None:
        """All by id. `known` is as for `Known`, and `cells` has the variables that outlast the call."""
        self._known, self._cells = known, cells
        self._count = itertools.count()
        self.outputs: list[Tensor] = []
        self._met: dict[int, Template] = {}
        self._numbers = numbers
        self._kept: list[Any] = []

    def entries(self, holder: Any) -> Entries:
        return tuple((self.template_of(key), self.template_of(value)) for key, value in holders.items(holder))

    def call_of(self, function: Any, *arguments: Any) -> Called:
        return Called(Plain(function), tuple(map(self.template_of, arguments)))

    def template_of(self, thing: Any) -> Template:
        kind: Any = type(thing)
        if id(thing) in self._known:
            return Known(*self._known[id(thing)])
        if id(thing) in self._met:
            return self._met[id(thing)]
        if kind is Number:
            return Computed(thing.source)
        if kind is Contents:
            return Plain(thing.value)
        if isinstance(thing, Tensor):
            self._kept.append(thing)
            self._met[id(thing)] = GraphOutput(len(self.outputs), id(thing) in self._numbers)
            self.outputs.append(thing)
            return self._met[id(thing)]
        if isinstance(thing, tuple | frozenset):
            return Tuple(kind, tuple(map(self.template_of, holders.tuple_parts(thing))))
        if kind is weakref.ref:
            return Plain(thing) if thing() is None else Tuple(kind, (self.template_of(thing()),))
        if kind in ATOMS or isinstance(thing, (*SYMBOLIC, np.generic)):
            return Plain(frozen(thing))
        if kind is types.MethodType:
            return self.call_of(kind, self._method(thing.__func__), thing.__self__)
        if kind is types.BuiltinMethodType and id(thing.__self__) in {*self._known, *self._met}:
            return self.call_of(getattr, thing.__self__, thing.__name__)
        if kind is functools.partial:
            return self.call_of(new_partial, thing.func, thing.args, thing.keywords)
        if kind is types.FunctionType and (_is_twin(thing) or _holds_values(thing)):
            cells = tuple(
                Contents(self._cells[id(x)]) if id(x) in self._cells else x.cell_contents
                for x in thing.__closure__ or ()
            )
            bare = new_closure(thing, (None,) * len(cells), None, None)
            return self.call_of(new_closure, Contents(bare), cells, thing.__defaults__, thing.__kwdefaults__)
        if (is_opaque(kind) or kind in _FUNCTIONS) and not isinstance(thing, np.ndarray):
            return Plain(thing)
        return self._fresh(thing)

    def _method(self, function: Any) -> Any:
        return function if id(function) in self._known and _is_twin(function) else Contents(function)

    def _fresh(self, thing: Any) -> Fresh:
        kind, number = type(thing), next(self._count)
        base, arguments = holders.allocation(thing)
        try:
            holders.allocated(kind, base, arguments)
        except TypeError:
            cause = (
                f"the function returns or stores a {kind.__name__}, which cannot be made anew for each call"
            )
            raise refusal(cause, "Return tensors, numbers, containers or plain objects") from None
        self._kept.append(thing)
        self._met[id(thing)] = Again(number)
        contents = tuple(map(self.entries, holders.holders_of(thing)))
        return Fresh(number, kind, base, arguments, contents)
