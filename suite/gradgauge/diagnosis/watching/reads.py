"""The names that a call reads, and its objects without the rest. A case file is made to be handed on."""

import dis
import enum
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.base.objects.introspection import nested_codes
from gradgauge.case.cloning import is_ordinary
from gradgauge.errors import is_user_file

_PLAIN = (bool, int, float, complex, type(None), enum.Enum, torch.dtype, torch.device, torch.Size)
_OF_ANY_MODULE = frozenset(vars(nn.Module()))
_ALL_ITEMS = ("items", "values", "keys")


def _names(code: types.CodeType, lines: set[int] | None = None) -> Iterator[str]:
    """The attributes, globals, closure variables and constant keys on these lines."""
    line_at = {at: line for start, stop, line in code.co_lines() for at in range(start, stop, 2)}
    for step in dis.get_instructions(code):
        is_name = step.opcode in (*dis.hasname, *dis.hasfree) or step.opname == "LOAD_CONST"
        if is_name and (lines is None or line_at.get(step.offset) in lines):
            values = step.argval if isinstance(step.argval, tuple | frozenset) else (step.argval,)
            yield from (value for value in values if isinstance(value, str))


@dataclass
class Reads:
    """Gathered while eager runs the call.

    Attributes:
        read: The names on the lines that ran.
        mentioned: Also those on the user's other lines, which compiled code or another probe may reach.
        functions: The user's functions that ran or are mentioned, by file and first line.
        dropped: The names whose values were left out so far.
    """

    read: set[str] = field(default_factory=set)
    mentioned: set[str] = field(default_factory=set)
    functions: set[tuple[str, int]] = field(default_factory=set)
    dropped: set[str] = field(default_factory=set)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        lines: dict[types.CodeType, set[int]] = {}
        nearby: dict[int, Any] = {}  # the scopes in which a function's callees are looked up

        def on_line(frame: types.FrameType, event: str, _: Any) -> Any:
            lines[frame.f_code].add(frame.f_lineno)
            return on_line

        def on_call(frame: types.FrameType, event: str, _: Any) -> Any:
            code = frame.f_code
            if is_user_file(code.co_filename):
                owners = type(frame.f_locals.get("self")).__mro__
                nearby.update({id(frame.f_globals): frame.f_globals, **{id(x): vars(x) for x in owners}})
                self.read.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])  # `**options`
            elif frame.f_globals.get("__name__", "").startswith("gradgauge."):
                return None
            lines.setdefault(code, set())
            return on_line

        def on_builtin(frame: types.FrameType, event: str, function: Any) -> None:
            holder = getattr(function, "__self__", None) if event == "c_call" else None
            if (
                isinstance(holder, dict)
                and function.__name__ in _ALL_ITEMS
                and is_user_file(frame.f_code.co_filename)
            ):
                self.read.update(key for key in holder if isinstance(key, str))

        outer = sys.gettrace(), sys.getprofile()
        sys.settrace(on_call)
        if outer[1] is None:  # cProfile cannot be put back
            sys.setprofile(on_builtin)
        try:
            yield
        finally:
            sys.settrace(outer[0])
            if outer[1] is None:
                sys.setprofile(None)
        self.read.update(name for code, ran in lines.items() for name in _names(code, ran))
        self._follow([code for code in lines if is_user_file(code.co_filename)], list(nearby.values()))

    def _follow(self, codes: list[types.CodeType], scopes: list[Any]) -> None:
        for code in codes:  # which grows
            self.functions.add((code.co_filename, code.co_firstlineno))
            new = {name for inner in nested_codes(code) for name in _names(inner)} - self.mentioned
            self.mentioned |= new
            for thing in (scope.get(name) for scope, name in itertools.product(scopes, new)):
                function = getattr(thing, "fget", None) or getattr(thing, "__func__", thing)
                members = vars(function).values() if isinstance(function, type) else (function,)
                found = (x.__code__ for x in members if isinstance(x, types.FunctionType))
                codes += [each for each in found if is_user_file(each.co_filename) and each not in codes]

    def keeps(self, name: Any, value: Any, *, of_module: bool = False) -> bool:
        """Text must have been read. Anything else need only be mentioned, and a module keeps its numbers."""
        name = name.decode(errors="replace") if isinstance(name, bytes) else name
        if not isinstance(name, str) or name in self.read or name.startswith("__"):
            return True
        parts = value if isinstance(value, list | tuple | set | frozenset) else (value,)
        if name in self.mentioned:
            is_kept = not any(isinstance(part, str | bytes) or hasattr(part, "__fspath__") for part in parts)
        else:
            is_kept = of_module and all(isinstance(part, _PLAIN) for part in parts)
        if not (is_kept or value is None):
            self.dropped.add(name)
        return is_kept


class Pruner:
    """Changes what a pickler is about to write, and never the objects themselves."""

    def __init__(self, reads: Reads) -> None:
        self._reads, self._made = reads, dict[int, tuple[Any, Any]]()

    def variables(self, named: dict[str, Any], *, of_module: bool = False) -> dict[str, Any]:
        """An attribute or a variable that is not read stays, as None."""
        return {
            name: self.data(value) if self._reads.keeps(name, value, of_module=of_module) else None
            for name, value in named.items()
        }

    def data(self, value: Any) -> Any:
        """A pickler offers no hook for the built-in containers, so they are pruned by whatever holds them."""
        if type(value) is tuple:
            return tuple(map(self.data, value))
        if type(value) not in (dict, list) or id(value) in self._made:
            return self._made.get(id(value), (value, value))[1]
        made = type(value)()
        self._made[id(value)] = value, made
        if isinstance(made, list):
            made += map(self.data, value)
        else:
            made.update(self._items(value.items()))
        return made

    def _items(self, items: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        return ((key, self.data(value)) for key, value in items if self._reads.keeps(key, value))

    def reduced(self, thing: Any, parts: tuple[Any, ...]) -> tuple[Any, ...]:
        """What `__reduce__` or cloudpickle gave for `thing`."""
        padded: list[Any] = [*parts, *[None] * (5 - len(parts))]
        make, args, state, members, items, *setter = padded
        if isinstance(thing, types.FunctionType) and state:
            slots, code = dict(state[1]), thing.__code__
            cells = zip(code.co_freevars, thing.__closure__ or (), strict=True)
            held = self.variables(
                {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
            )
            own = (
                types.CellType(held[name]) if name in held else types.CellType() for name in code.co_freevars
            )
            slots["__globals__"] = self.variables(slots["__globals__"])
            state = state[0], {**slots, "__closure__": tuple(own) or None}
        elif isinstance(thing, type) and state:
            # A dataclass repeats its defaults in these two.
            is_made = not self._reads.mentioned.isdisjoint((thing.__name__, "__init__"))
            held = {k: v for k, v in state[0].items() if k != "__doc__" and (k != "__init__" or is_made)}
            state = self.variables(held), state[1]
        elif isinstance(state, dict):
            state = self._attributes(state, isinstance(thing, nn.Module))
        elif isinstance(state, tuple) and [type(part) for part in state] in (
            [dict, dict],
            [type(None), dict],
        ):  # slots
            state = tuple(part and self.variables(part) for part in state)
        if items is not None and id(thing) not in self._made:
            items = self._items(items)
        return make, args, state, members and map(self.data, members), items, *setter

    def _attributes(self, state: dict[str, Any], of_module: bool) -> dict[str, Any]:
        registries = {name: value for name, value in state.items() if of_module and name in _OF_ANY_MODULE}
        self._made |= {id(value): (value, value) for value in registries.values()}
        rest = {name: value for name, value in state.items() if name not in registries}
        return {**self.variables(rest, of_module=of_module), **registries}


def blank_the_rest(tensors: Iterable[Tensor]) -> None:
    """Zero the memory around and between these copies. A batch is often a view of the whole data set."""
    by_storage: dict[object, list[Tensor]] = {}
    for tensor in filter(is_ordinary, tensors):
        by_storage.setdefault((tensor.untyped_storage().data_ptr(), tensor.dtype), []).append(tensor.detach())
    for first, *others in by_storage.values():
        size = first.untyped_storage().nbytes() // first.element_size()
        if not (first.is_contiguous() and first.numel() == size):
            is_unread = torch.ones(size, dtype=torch.bool, device=first.device)
            for view in (first, *others):
                is_unread.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(False)
            first.as_strided((size,), (1,), 0).masked_fill_(is_unread, 0)
