"""Everything that a callable can read or change: its modules, closures and globals."""

import functools
import logging
import types
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.errors import is_user_file
from gradgauge.objects import pytree
from gradgauge.objects.introspection import mentioned_names

_CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type)
_ATOMS = (str, bytes, int, float, complex, type(None), torch.dtype, torch.device, logging.Logger)
_MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")


@dataclass(frozen=True)
class Slot:
    """A closure variable or a global: state that `copy.deepcopy` does not follow."""

    home: types.CellType | dict[str, Any]
    name: str

    def get(self) -> Any:
        return self.home[self.name] if isinstance(self.home, dict) else self.home.cell_contents

    def set(self, value: Any) -> None:
        if isinstance(self.home, dict):
            self.home[self.name] = value
        else:
            self.home.cell_contents = value


@dataclass
class Reach:
    """What was found, under the names that the user would use.

    Attributes:
        tensors: Every tensor, once.
        registered: The names of those that are parameters or buffers.
        modules: Every module, parents first.
        roots: The modules that are no other's child.
        slots: The closure variables and globals that hold data.
        foreign: Objects that the walk cannot look into.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)
    registered: set[str] = field(default_factory=set)
    modules: dict[str, nn.Module] = field(default_factory=dict)
    roots: dict[str, nn.Module] = field(default_factory=dict)
    slots: list[Slot] = field(default_factory=list)
    foreign: list[Any] = field(default_factory=list)


def reach(fn: Any, others: Mapping[str, Any] | None = None) -> Reach:
    walk = _Walk()
    for name, start in {"": fn, **(others or {})}.items():
        walk.visit(name, start)
    return walk.found


def _join(prefix: str, name: Any) -> str:
    return f"{prefix}.{name}" if prefix else str(name)


def unused_name(name: str, taken: Mapping[str, Any]) -> str:
    while name in taken:
        name += "'"
    return name


class _Walk:
    def __init__(self) -> None:
        self.found = Reach()
        self._seen: dict[Any, Any] = {}  # holds the objects, so that no id is reused

    def _is_new(self, key: Any, thing: Any) -> bool:
        new = key not in self._seen
        self._seen[key] = thing
        return new

    def visit(self, name: str, thing: Any) -> None:
        if isinstance(thing, _ATOMS) or not self._is_new(id(thing), thing):
            return
        if isinstance(thing, Tensor):
            self.found.tensors[unused_name(name, self.found.tensors)] = thing
        elif isinstance(thing, nn.Module):
            self._module(unused_name(name, self.found.modules), thing)
        elif isinstance(thing, types.FunctionType):
            self._function(thing)
        elif isinstance(thing, types.MethodType):
            self.visit(name, thing.__self__)
            self.visit(name, thing.__func__)
        elif isinstance(thing, functools.partial):
            for key, part in ((name, thing.func), ("bound", thing.args), *thing.keywords.items()):
                self.visit(key, part)
        elif isinstance(thing, torch.jit.ScriptFunction):
            self.found.foreign.append(thing)
        elif isinstance(thing, type):
            self._class(thing)
        else:
            self._object(name, thing)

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
            if not isinstance(module, torch.jit.ScriptModule):
                self.visit(path, type(module))
                for key, value in vars(module).items():
                    if key not in _MODULE_REGISTRIES and not (isinstance(value, dict | set) and not value):
                        self.visit(_join(path, key), value)

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base.__module__.partition(".")[0] not in ("torch", "builtins"):
                for member in vars(base).values():
                    function = getattr(member, "__func__", member) if type(member) is staticmethod else member
                    if isinstance(function, types.FunctionType) and (
                        issubclass(kind, nn.Module) or is_user_file(function.__code__.co_filename)
                    ):
                        self.visit("", function)

    def _object(self, name: str, thing: Any) -> None:
        if isinstance(thing, types.ModuleType | types.BuiltinFunctionType):
            return
        held = pytree.children(thing)
        indexed = isinstance(thing, Mapping | list | tuple)
        if not indexed:
            self.visit(name, type(thing))
            if not held:
                self.found.foreign.append(thing)
        for key, child in held.items():
            label = "..." if isinstance(key, Tensor) else repr(key)
            self.visit(f"{name}[{label}]" if indexed else _join(name, key), child)

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        users = is_user_file(code.co_filename)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                wraps = isinstance(
                    cell.cell_contents, Tensor | nn.Module | types.FunctionType | types.MethodType
                )
                if users or wraps:
                    self._slot(Slot(cell, name))
        scope = function.__globals__
        for name in mentioned_names(code, "GLOBAL") if users else code.co_names:
            # A library's scripted functions count too: the reference must not share their optimised plans.
            if name in scope and (users or isinstance(scope[name], torch.jit.ScriptFunction)):
                self._slot(Slot(scope, name))
                if isinstance(scope[name], types.ModuleType):
                    self._sibling(scope[name], code)

    def _sibling(self, module: types.ModuleType, code: types.CodeType) -> None:
        scope = vars(module)
        if scope.get("__file__") and is_user_file(scope["__file__"]):
            for name in filter(scope.__contains__, mentioned_names(code)):
                self._slot(Slot(scope, name))

    def _slot(self, slot: Slot) -> None:
        value = slot.get()
        if self._is_new((id(slot.home), slot.name), slot.home):
            if not isinstance(value, _CODE):
                self.found.slots.append(slot)
            self.visit(slot.name, value)
