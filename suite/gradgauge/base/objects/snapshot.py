"""Everything that a call can read, found by walking from the function or from its arguments."""

import array
import enum
import functools
import operator
import os
import random
import threading
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from ctypes import CDLL
from dataclasses import dataclass
from typing import Any
from unittest.mock import NonCallableMock

import numpy as np
import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects import holders, scopes, walk
from gradgauge.base.objects.extensions import extension_of
from gradgauge.base.objects.holders import Fields
from gradgauge.base.objects.walk import ATOMS, is_opaque
from gradgauge.errors import UsageError

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_UNSPOKEN = ("_parameters", "_buffers", "_modules", "_python_modules", "_c", "cell_contents", "_tensordict")
_IMMUTABLE = (tuple, frozenset)
Path = tuple[Any, ...]
ROOT: Path = ("root",)
_NUMBERS = frozenset({int, float, np.float64, np.float32, np.int64, np.int32})
_STATELESS = """logging threading _thread typing dataclasses pathlib fractions decimal datetime re enum
numpy sympy operator _operator functools types abc _abc unittest _pytest torch gradgauge pybind11_builtins"""
_DATA = (*ATOMS, np.ndarray, np.generic)
_KEPT_IN_C = {deque: "maxlen", defaultdict: "default_factory", BaseException: "args"}
_OF_A_CLASS = ("__name__", "__qualname__", "__bases__")
_TELLING = ("_flag", "_mask")  # of an Event, and of a masked array
_HOLD_DATA = ("dict_keys", "dict_values", "dict_items", "memoryview", "Reducer")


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


def is_number(value: Any) -> bool:
    return type(value) in _NUMBERS


@dataclass
class Slot:
    """A place whose value keeps changing, and so is no part of the tokens. `inner` leads into tuples."""

    holder: Any
    key: Any
    inner: tuple[int, ...]
    name: str
    value: Any


@functools.cache
def _hides_state(kind: Any) -> bool:
    """Whether objects of this type can change in ways that a walk does not see."""
    if kind.__name__ in _HOLD_DATA or issubclass(kind, NonCallableMock):
        return True
    if hasattr(kind, "__get__") or kind is type(os.environ):  # a descriptor has none, and reads are observed
        return False
    written_in_c = [
        base for base in kind.__mro__ if type(vars(base).get("__new__")) is types.BuiltinFunctionType
    ]
    if issubclass(kind, (*holders.CONTAINERS, BaseException, *GENERATORS, torch.nn.Module)):
        return False
    has_fields = kind.__dictoffset__ or "__slots__" in vars(kind)
    if has_fields and written_in_c == [object] and not is_opaque(kind):
        return False
    home = (written_in_c[0] if has_fields and not is_opaque(kind) else kind).__module__.partition(".")[0]
    return issubclass(kind, Iterator) or not (
        home in (*_STATELESS.split(), "builtins") or issubclass(kind, enum.Enum)
    )


class Snapshot:
    """What was found. Two snapshots with equal `tokens` differ in nothing but their tensors.

    Attributes:
        root: A list that holds where the walk began.
        tokens: The structure and every plain value.
        tensors: Each tensor, once. `paths` says how each was reached.
        objects: Each object with an identity, tensors included.
        instances: Those that are known by their class and their `__dict__`.
        holders: Each place that holds values; `holder_paths` says how each was reached.
        arrays: NumPy arrays, whose contents count as plain values.
        generators: Random generators that are not PyTorch's.
        slots: The places with a name in `changing`. Only the type of their value is a token.
        unguarded: Objects whose state cannot be seen, such as an iterator, each with its path.
        watched: The plain values of objects that are not entered, such as a logger. They are never written.
        summaries: If it explains itself, what each name holds, in a form that can be compared.
    """

    def __init__(
        self,
        root: Any,
        known: "Snapshot | None" = None,
        explain: bool = False,
        changing: Collection[str] = (),
    ) -> None:
        """With `known`, the root is a call's `(args, kwargs)`, and what that has found is only referred to.

        `explain` keeps the path of each token.
        """
        self.instances: list[Any] = []
        self.arrays: list[np.ndarray] = []
        self.generators: list[Any] = []
        self.token_paths: list[Path] | None = [] if explain else None
        self._known = known.places if known else {}
        self.root = [root]
        self.slots: list[Slot] = []
        self.unguarded: list[tuple[Any, Path]] = []
        self.watched: list[Fields] = []
        self.summaries: dict[str, Any] = {}
        self._changing = changing
        self._by_name = explain or bool(changing)
        if known and not self._by_name and self._took_plain_call(*root):
            return
        self.tokens: list[Any] = []
        self.tensors: list[Tensor] = []
        self.paths: list[Path] = []
        self.objects: list[Any] = []
        self.holders: list[Any] = []
        self.holder_paths: list[Path] = []
        self.places: dict[int, int] = {}
        try:
            self._visit(self.root, ROOT)
        except RecursionError:
            raise UsageError(
                "The objects that the function can reach nest too deeply. Give it only what it needs."
            ) from None

    def add(self, thing: Any, name: str) -> None:
        self._visit(thing, ((), name))

    def add_variables(self, scope: dict[str, Any], names: list[str]) -> None:
        self._scope(Fields(scope, names), ((), scope.get("__name__", "")))

    def variables(self) -> list[tuple[int, str]]:
        """The globals that it covers, each as the id of its module's namespace and its name."""
        return [(id(x.owner), name) for x in self.holders if isinstance(x, Fields) for name in x.names]

    def submodules(self) -> dict[int, str]:
        """The name of each module, by id."""
        paths = {id(holder): path for holder, path in zip(self.holders, self.holder_paths, strict=True)}
        modules = [x for x in self.objects if isinstance(x, torch.nn.Module)]
        return {id(module): name_of(paths.get(id(vars(module)), ())) for module in modules}

    def explained(self) -> list[Path]:
        """The path of each token, if the snapshot was asked to explain."""
        paths = self.token_paths or [()]
        return (paths + paths[-1:] * len(self.tokens))[: len(self.tokens)]

    def _took_plain_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Find at once what the walk, a sixth of a small call, would find among distinct tensors."""
        places = {id(x): n for n, x in enumerate(args, 1) if type(x) is Tensor and not x.__dict__}
        if kwargs or len(places) != len(args) or not self._known.keys().isdisjoint(places):
            return False
        places[id(self.root)], places[id(kwargs)] = 0, len(args) + 1
        self.places, self.tensors, self.objects = places, [*args], [self.root, *args, kwargs]
        self.holders, (tokens, paths) = [self.root, kwargs], _plain_call(len(args))
        self.tokens, self.paths, self.holder_paths = [*tokens], [*paths], [ROOT, ((ROOT, 0), 1)]
        return True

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
            if kind is not tuple:
                self._watch_added(thing, path)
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
            elif kind is OrderedDict and not self._known and _is_registry(path[-1]):
                tokens.append(kind)  # a module has a dozen, and none has attributes of its own to guard
                self._enter(thing, path)
            else:
                self._object(thing, path)

    def _enter(self, holder: Any, path: Path) -> None:
        self.holders.append(holder)
        self.holder_paths.append(path)
        held = holder.items() if type(holder) is dict else holders.items(holder)
        if self._by_name and not isinstance(holder, holders.Polled | set):
            held = [(key, self._masked(value, (path, key), holder, key)) for key, value in held]
        self.tokens.append(len(held))
        for key, value in held:
            if type(key) is str or type(key) is int:
                self.tokens.append(key)
            else:
                self._visit(key, (path, ...))
            self._visit(value, (path, key))

    def _masked(self, value: Any, path: Path, holder: Any, key: Any, *inner: int) -> Any:
        """The value, with a token for its type in place of each part that is a slot."""
        kind = type(value)
        if value is None or kind is bool or isinstance(value, Tensor) or _is_registry(key):
            return value
        if isinstance(value, tuple) and kind not in ATOMS:
            olds = holders.tuple_parts(value)
            parts = [self._masked(part, (path, n), holder, key, *inner, n) for n, part in enumerate(olds)]
            return value if all(map(operator.is_, parts, olds)) else holders.rebuilt_tuple(kind, parts)
        name = name_of(path)
        if name in self._changing and value is not holders.Absent:
            self.slots.append(Slot(holder, key, inner, name, value))
            return f"\0{kind.__module__}.{kind.__qualname__}"
        if self.token_paths is not None and name and (summary := _summary(value)) is not None:
            self.summaries[name] = summary
        return value

    def _object(self, thing: Any, path: Path) -> None:
        kind: Any = type(thing)
        tokens = self.tokens
        if isinstance(thing, (int, float, str, bytes, np.ndarray, functools.partial)):
            self._watch_added(thing, path)
        if isinstance(thing, types.FunctionType):
            tokens.append(thing.__code__)
            names = iter(thing.__code__.co_freevars)
            for holder in scopes.of_function(thing):
                name = next(names, None)
                self._scope(holder, ((), name) if name else ())
        elif (callable(thing) or isinstance(thing, CDLL)) and extension_of(thing):
            tokens.append(Same(thing))
            self.unguarded.append((thing, path))
        elif isinstance(thing, type):
            tokens.append(thing)
            if scopes.is_users(thing):
                self.watched.append(Fields(thing, _OF_A_CLASS))
                tokens.append(tuple(self.watched[-1].values()))
            for holder in scopes.of_class(thing):
                self._enter(holder, ((), thing.__name__))
            for base in filter(scopes.is_worth_following, (*thing.__bases__, kind)):
                self._visit(base, path)
        elif isinstance(thing, types.ModuleType):
            tokens.append(thing)
            for holder in scopes.of_module(thing):
                self._scope(holder, path)
        elif isinstance(thing, np.ndarray | np.generic):
            tokens.append((kind, thing.shape, str(thing.dtype), thing.tobytes()))
            self.arrays += [thing] if isinstance(thing, np.ndarray) else []
            if thing.dtype.hasobject:
                self._visit(tuple(thing.ravel().tolist()), path)
        elif isinstance(thing, int | float | str | bytes):
            tokens.append((kind, thing))
        elif isinstance(thing, ContextVar | bytearray | array.array):
            tokens.append(kind)
            self._enter(holders.Reading(thing, ("value",)), path)
        elif isinstance(thing, threading.local):
            tokens.append(kind)
            self.instances.append(thing)  # each thread finds another `__dict__` there
            if scopes.is_worth_following(kind):
                self._visit(kind, path)
            self._enter(vars(thing), path)
        elif isinstance(thing, compat.CppModule):
            tokens.append(kind)
            stored = holders.ScriptFields(thing, compat.script_attributes(thing))
            plain = [name for name, value in holders.items(stored) if _is_plain(value)]
            self._enter(holders.ScriptFields(thing, plain), path)
        elif (fixed := walk.parts(thing)) is not None:
            tokens.append(kind)
            for part in fixed.values():
                self._visit(part, path)
        elif _hides_state(kind):
            tokens.append(Same(thing))
            self.unguarded.append((thing, path))
            for holder in () if is_opaque(kind) else holders.holders_of(thing):
                self._enter(holder, path)
        elif is_opaque(kind) or isinstance(thing, GENERATORS) or not (held := holders.holders_of(thing)):
            tokens.append(thing if kind.__module__ in ("pathlib", "fractions", "decimal") else Same(thing))
            self.generators += [thing] if isinstance(thing, GENERATORS) else []
            if isinstance(thing, enum.Enum):
                self._visit(kind, path)
            elif not isinstance(thing, GENERATORS):
                self._watch(getattr(thing, "__dict__", {}), path)
        else:
            tokens.append(kind)
            self.instances += [thing] if kind.__dictoffset__ else []
            if isinstance(thing, compat.RecursiveScriptModule):
                compat.fetch_script_methods(thing)
            if scopes.is_worth_following(kind):
                self._visit(kind, path)
            for name in (name for base, name in _KEPT_IN_C.items() if isinstance(thing, base)):
                self.watched += (
                    [] if isinstance(thing, deque) else [Fields(thing, [name])]
                )  # it is fixed there
                self._visit(getattr(thing, name), (path, name))
            for holder in held:
                self._enter(holder, path)

    def _watch_added(self, value: Any, path: Path) -> None:
        """What is known by its value may have attributes besides, as a subclass of `float` may."""
        if attributes := getattr(value, "__dict__", None):
            self._watch(attributes, path, (*_DATA, *holders.CONTAINERS))

    def _watch(self, attributes: dict[str, Any], path: Path, kinds: tuple[type, ...] = _DATA) -> None:
        public = [name for name in attributes if name[0] != "_" or name in _TELLING]
        self.watched.append(Fields(attributes, [x for x in public if isinstance(attributes[x], kinds)]))
        for name, value in holders.items(self.watched[-1]):
            self._visit(value, (path, name))

    def _scope(self, holder: Any, path: Path) -> None:
        """As `_enter`, but a Python module is known by identity: the code says which names it reads."""
        for value in holder.values() if isinstance(holder, Fields) and type(holder.owner) is dict else ():
            if isinstance(value, types.ModuleType) and id(value) not in self.places:
                self.places[id(value)] = len(self.objects)
                self.objects.append(value)
                self.tokens.append(value)
        self._enter(holder, path)


@functools.cache
def _plain_call(tensors: int) -> tuple[list[Any], list[Path]]:
    tokens = [list, 1, 0, (tuple, 2), (tuple, tensors), *[Tensor] * tensors, dict, 0]
    return tokens, [(((ROOT, 0), 0), place) for place in range(tensors)]


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return type(value) in ATOMS or isinstance(value, Tensor)


def _is_registry(key: Any) -> bool:
    """Whether a module keeps its parameters, submodules or hooks under this key."""
    return type(key) is str and (key in _UNSPOKEN[:4] or (key[:1] == "_" and "_hooks" in key))


def _summary(value: Any) -> Any:
    """Enough to see that a value has changed, for those that may be left without a guard."""
    kind: Any = type(value)
    if kind in (int, float, str, bytes):
        return token(value)
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.tobytes()
    if isinstance(value, holders.CONTAINERS):
        return kind, len(holders.items(value))
    return (kind, Same(value)) if _hides_state(kind) else None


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
