"""Everything that a call can read, found by walking from the function or from its arguments."""

import array
import random
import threading
import types
from collections.abc import Collection
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradgauge import compat
from gradgauge.errors import UsageError
from gradgauge.objects import holders, scopes, walk
from gradgauge.objects.holders import Fields
from gradgauge.objects.walk import ATOMS, is_opaque

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_UNSPOKEN = ("_parameters", "_buffers", "_modules", "_python_modules", "_c", "cell_contents", "_tensordict")
_IMMUTABLE = (tuple, frozenset)
Path = tuple[Any, ...]
ROOT: Path = ("root",)


class Same:
    """Equal only to another that holds the very same object."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.thing is self.thing


def token(atom: Any) -> Any:
    """Tells apart what `==` confuses: 1 and True, 0.0 and -0.0. NaN equals itself."""
    kind = type(atom)
    if kind is str or atom is None:
        return atom
    return kind, repr(atom) if kind in (float, complex) else atom


class Snapshot:
    """What was found. Two snapshots with equal `tokens` differ in nothing but their tensors.

    Attributes:
        root: A list that holds where the walk began.
        tokens: The structure and every plain value.
        tensors: Each tensor, once. `paths` says how each was reached.
        objects: Each object with an identity, tensors included.
        holders: Each place that holds values; `holder_paths` says how each was reached.
        arrays: NumPy arrays, whose contents count as plain values.
        generators: Random generators that are not PyTorch's.
    """

    def __init__(
        self, root: Any, known: "Snapshot | None" = None, explain: bool = False, unread: Collection[str] = ()
    ) -> None:
        """Whatever `known` has found is only referred to, and attributes and globals in `unread` are skipped.

        `explain` keeps the path of each token.
        """
        self.tokens: list[Any] = []
        self.tensors: list[Tensor] = []
        self.paths: list[Path] = []
        self.objects: list[Any] = []
        self.holders: list[Any] = []
        self.holder_paths: list[Path] = []
        self.arrays: list[np.ndarray] = []
        self.generators: list[Any] = []
        self.places: dict[int, int] = {}
        self.token_paths: list[Path] | None = [] if explain else None
        self._known = known.places if known else {}
        self.root = [root]
        self._unread = unread
        try:
            self._visit(self.root, ROOT)
        except RecursionError:
            raise UsageError(
                "The objects that the function can reach nest too deeply. Give it only what it needs."
            ) from None

    def add(self, thing: Any, name: str) -> None:
        self._visit(thing, ((), name))

    def explained(self) -> list[Path]:
        """The path of each token, if the snapshot was asked to explain."""
        paths = self.token_paths or [()]
        return (paths + paths[-1:] * len(self.tokens))[: len(self.tokens)]

    def _visit(self, thing: Any, path: Path) -> None:
        kind, tokens = type(thing), self.tokens
        if self.token_paths is not None:
            self.token_paths += self.token_paths[-1:] * (len(tokens) - len(self.token_paths))
            self.token_paths.append(path)
        if kind in ATOMS:
            tokens.append(token(thing))
        elif isinstance(thing, _IMMUTABLE):
            parts = thing if kind is tuple else holders.tuple_parts(thing)
            tokens.append((kind, len(parts)))
            for place, part in enumerate(parts):
                self._visit(part, (path, place))
        elif id(thing) in self._known:
            tokens.append(("known", self._known[id(thing)]))
        elif id(thing) in self.places:
            tokens.append(("again", self.places[id(thing)]))
        else:
            self.places[id(thing)] = len(self.objects)
            self.objects.append(thing)
            if isinstance(thing, Tensor):
                tokens.append(Tensor)
                self.tensors.append(thing)
                self.paths.append(path)
                if not self._known or thing.__dict__:  # state is watched for attributes that it gains
                    self._enter(thing.__dict__, path)
            elif kind is dict or kind is list:
                tokens.append(kind)
                self._enter(thing, path)
            else:
                self._object(thing, path)

    def _enter(self, holder: Any, path: Path, variables: bool = False) -> None:
        self.holders.append(holder)
        self.holder_paths.append(path)
        held = holder.items() if type(holder) is dict else holders.items(holder)
        if variables and self._unread:
            held = [(key, value) for key, value in held if key not in self._unread]
        self.tokens.append(len(held))
        for key, value in held:
            if type(key) is str or type(key) is int:
                self.tokens.append(key)
            else:
                self._visit(key, (path, ...))
            self._visit(value, (path, key))

    def _object(self, thing: Any, path: Path) -> None:
        kind: Any = type(thing)
        tokens = self.tokens
        if isinstance(thing, types.FunctionType):
            tokens.append(thing.__code__)
            names = iter(thing.__code__.co_freevars)
            for holder in scopes.of_function(thing):
                name = next(names, None)
                self._scope(holder, ((), name) if name else ())
        elif isinstance(thing, type):
            tokens.append(thing)
            for holder in scopes.of_class(thing):
                self._enter(holder, ((), thing.__name__))
            for base in filter(scopes.is_worth_following, thing.__bases__):
                self._visit(base, path)
        elif isinstance(thing, types.ModuleType):
            tokens.append(thing)
            for holder in scopes.of_module(thing):
                self._scope(holder, path)
        elif isinstance(thing, np.ndarray | np.generic):
            tokens.append((kind, thing.shape, str(thing.dtype), thing.tobytes()))
            self.arrays += [thing] if isinstance(thing, np.ndarray) else []
        elif isinstance(thing, int | float | str | bytes):
            tokens.append((kind, thing))
        elif isinstance(thing, ContextVar | bytearray | array.array):
            tokens.append(kind)
            self._enter(holders.Reading(thing, ("value",)), path)
        elif isinstance(thing, threading.local):
            tokens.append(kind)
            self._enter(vars(thing), path)
        elif isinstance(thing, torch.ScriptModule):
            tokens.append(kind)
            stored = holders.ScriptFields(thing, compat.script_attributes(thing))
            plain = [name for name, value in holders.items(stored) if _is_plain(value)]
            self._enter(holders.ScriptFields(thing, plain), path)
        elif (fixed := walk.parts(thing)) is not None:
            tokens.append(kind)
            for part in fixed.values():
                self._visit(part, path)
        elif is_opaque(kind) or isinstance(thing, GENERATORS) or not (held := holders.holders_of(thing)):
            tokens.append(thing if kind.__module__ in ("pathlib", "fractions", "decimal") else Same(thing))
            self.generators += [thing] if isinstance(thing, GENERATORS) else []
        else:
            tokens.append(kind)
            if isinstance(thing, torch.jit.RecursiveScriptModule):
                compat.fetch_script_methods(thing)
            if scopes.is_worth_following(kind):
                self._visit(kind, path)
            for holder in held:
                self._enter(holder, path, variables=holder is not thing)

    def _scope(self, holder: Any, path: Path) -> None:
        """As `_enter`, but a Python module is known by identity: the code says which names it reads."""
        for value in holder.values() if isinstance(holder, Fields) and type(holder.owner) is dict else ():
            if isinstance(value, types.ModuleType) and id(value) not in self.places:
                self.places[id(value)] = len(self.objects)
                self.objects.append(value)
                self.tokens.append(value)
        self._enter(holder, path, variables=isinstance(holder, Fields) and type(holder.owner) is dict)


def _is_plain(value: Any) -> bool:
    return type(value) in ATOMS or isinstance(value, Tensor)


def keys_of(path: Path) -> list[Any]:
    keys = []
    while path and path is not ROOT:
        path, key = path
        keys += [] if path is ROOT else [key]
    return keys[::-1]


def name_of(path: Path) -> str:
    """A path as the user would write it, such as `net.0.weight` or `data.positions`."""
    keys = [str(key) if isinstance(key, str | int) else "*" for key in keys_of(path)]
    return ".".join(key for key in keys if key not in _UNSPOKEN)
