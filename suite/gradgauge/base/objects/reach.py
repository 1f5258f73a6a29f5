"""The tensors, modules and numbers that a callable can read or change, under the user's names for them."""

import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from gradgauge.base import compat
from gradgauge.base.objects import scopes
from gradgauge.base.objects.walk import ATOMS, Edge, edges, parts

_CODE = (types.FunctionType, types.ModuleType, type)
_REGISTRIES = ("_parameters", "_buffers", "_modules")
# All that is followed out of a library's function or class. The reference must not share a scripted
# function's optimised plan.
_IN_LIBRARIES = (Tensor, nn.Module, types.MethodType, staticmethod, compat.ScriptFunction, *_CODE)


@dataclass
class Reach:
    """What was found.

    Attributes:
        tensors: Every tensor, once.
        registered: The names of those that are parameters or buffers.
        modules: Every module, parents first.
        roots: The modules that are no other's child.
        numbers: The Python floats and integers that can be replaced.
        variables: Data that `copy.deepcopy` does not follow, because a function or a class holds it.
        foreign: Objects that the walk cannot look into.
        unordered: The members of sets.
        holds_compiled: Whether a function or module that `torch.compile` made is among them.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)
    registered: set[str] = field(default_factory=set)
    modules: dict[str, nn.Module] = field(default_factory=dict)
    roots: dict[str, nn.Module] = field(default_factory=dict)
    numbers: dict[str, Edge] = field(default_factory=dict)
    variables: list[Edge] = field(default_factory=list)
    foreign: list[Any] = field(default_factory=list)
    unordered: list[Any] = field(default_factory=list)
    holds_compiled: bool = False


def reach(
    fn: Any,
    others: Mapping[str, Any] | None = None,
    ranks: Mapping[int, int] | None = None,
    skip: Iterable[Any] = (),
) -> Reach:
    """`ranks` orders the members of sets by `id`, so that they have the same names in every copy."""
    walk = _Walk(ranks or {}, skip)
    for name, start in {"": fn, **(others or {})}.items():
        walk.visit(name, start)
    return walk.found


def unused_name(name: str, taken: Mapping[str, Any]) -> str:
    while name in taken:
        name += "'"
    return name


def _is_worth_a_look(key: Any, value: Any) -> bool:
    """Most of a module's attributes are empty tables of hooks."""
    return not (key in _REGISTRIES or type(value) is bool or (isinstance(value, dict | set) and not value))


class _Walk:
    def __init__(self, ranks: Mapping[int, int], skip: Iterable[Any]) -> None:
        self.found = Reach()
        self._ranks = ranks
        self._seen: dict[Any, Any] = {id(thing): thing for thing in skip}  # held, so that no id is reused

    def _is_new(self, key: Any, thing: Any) -> bool:
        new = key not in self._seen
        self._seen[key] = thing
        return new

    def visit(self, name: str, thing: Any) -> None:
        if type(thing) in ATOMS or not self._is_new(id(thing), thing):
            return
        if isinstance(thing, Tensor):
            self.found.tensors[unused_name(name, self.found.tensors)] = thing
        elif isinstance(thing, nn.Module):
            self._module(unused_name(name, self.found.modules), thing)
        elif isinstance(thing, _CODE):
            self._code(thing)
        elif isinstance(thing, set | frozenset):
            for place, member in enumerate(sorted(thing, key=lambda each: self._ranks.get(id(each), 0))):
                self.found.unordered.append(member)
                self.visit(f"{name}[{place}]", member)
        elif (fixed := parts(thing)) is not None:
            for step, part in fixed.items():
                named = {"bound": part} if step == ".args" else part if step == ".keywords" else {name: part}
                for key, value in named.items():
                    self.visit(key, value)
        else:
            held = list(edges(thing))
            if not isinstance(thing, dict | list | tuple) and all(edge.value is type(thing) for edge in held):
                self.found.foreign.append(thing)
            for edge in held:
                self._follow(name + edge.step, edge)

    def _follow(self, name: str, edge: Edge) -> None:
        name = name.removeprefix(".")
        if type(edge.value) in (float, int) and edge.holder is not None:
            self.found.numbers[unused_name(name, self.found.numbers)] = edge
        self.visit(name, edge.value)

    def _module(self, name: str, root: nn.Module) -> None:
        self.found.roots[name] = root
        for path, tensor in (*root.named_parameters(name), *root.named_buffers(name)):
            if self._is_new(id(tensor), tensor):
                path = unused_name(path, self.found.tensors)
                self.found.tensors[path] = tensor
                self.found.registered.add(path)
        members = dict(root.named_modules(prefix=name))
        self.found.modules.update(members)
        self._seen.update({id(module): module for module in members.values()})
        for path, module in members.items():
            for edge in () if isinstance(module, compat.ScriptModule) else edges(module, _is_worth_a_look):
                self._follow(path + edge.step, edge)

    def _code(self, code: Any) -> None:
        self.found.holds_compiled |= compat.is_compiled(code)
        for edge in edges(code):
            value = edge.value
            is_wanted = scopes.is_users(code if edge.scope is None else edge.scope) or isinstance(
                value, _IN_LIBRARIES
            )
            # A function's own edges already lead to the names that it reads in a module.
            if not is_wanted or isinstance(value, types.ModuleType):
                continue
            if edge.holder is None or self._is_new(edge.place, edge):
                is_method = isinstance(code, type) and hasattr(type(value), "__get__")
                if not (is_method or isinstance(value, (*_CODE, types.CodeType, types.BuiltinFunctionType))):
                    self.found.variables.append(edge)
                is_attribute = edge.scope is None and not edge.around
                self._follow(code.__name__ + edge.step if is_attribute else edge.name, edge)
