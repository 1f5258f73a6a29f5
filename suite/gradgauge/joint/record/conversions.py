"""`int`, `float`, `len`, `math`, `type` and the like, for the numbers that are symbolic while tracing.

Python makes these return plain numbers, whatever they are given. So the modules whose code is traced get
other functions under the same names for that time.
"""

import math
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from gradgauge.base.compat import example_of
from gradgauge.engines.symbols import SYMBOLIC, frozen
from gradgauge.joint.ir.lines import is_machinery
from gradgauge.joint.record.numbers import COMPARISONS, Number, computed
from gradgauge.joint.record.recorder import Recorder

_TORCH = Path(torch.__file__).parent
_MODEL_CODE = (str(_TORCH / "nn"), str(Path(__file__).parents[1] / "capture" / "torchscript.py"))

Scope = tuple[dict[str, Any], Iterable[str]]
"""A module's globals, and the names that its traced code looks up."""


class _Builtin(type):
    """Stands for a built-in class, in `isinstance` too."""

    plain: type

    def __instancecheck__(cls, thing: Any) -> bool:
        return isinstance(thing, cls.plain)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls.plain)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.plain

    def __hash__(cls) -> int:
        return hash(cls.plain)


class _Conversion(_Builtin):
    """Stands for `int` or `float`."""

    symbolic: type
    recorder: Recorder

    def __instancecheck__(cls, thing: Any) -> bool:
        return isinstance(thing, cls.plain | cls.symbolic)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not cls.recorder.is_recording_here():
            return cls.plain(*args, **kwargs)
        (thing,) = args
        if isinstance(thing, Tensor) and cls.recorder.changes(thing):
            if not thing.is_floating_point():
                thing = thing.item()
            elif cls.plain is float:
                return thing.item()
        if type(thing) is cls.symbolic:
            return thing
        if type(thing) is Number or type(thing) in SYMBOLIC:
            return computed(cls.recorder, f"{cls.plain.__name__}({{}})", cls.plain, thing)
        return cls.plain(thing)


def _length(thing: Any) -> Any:
    return thing.shape[0] if isinstance(thing, Tensor) and thing.dim() else len(thing)


def _questions(items: Collection[int]) -> dict[str, Any]:
    """The builtins that ask what a thing is."""

    def in_eager(thing: Any) -> Any:
        if id(thing) in items:
            return 0.0
        if type(thing) is Number:
            return thing.value
        return example_of(thing) if type(thing) in SYMBOLIC else thing

    def is_instance(thing: Any, kind: Any) -> bool:
        # A library may test for `SymInt`, to keep a size symbolic.
        return isinstance(in_eager(thing), kind) or (type(thing) in SYMBOLIC and isinstance(thing, kind))

    class Type(_Builtin):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            kind = type(in_eager(args[0])) if len(args) == 1 else type(*args, **kwargs)
            named = sys._getframe(1).f_globals.get(kind.__name__)  # so that `type(3) is int` holds there
            return named if type(named) in (Type, _Conversion) and named == kind else kind

        def __getitem__(cls, argument: Any) -> Any:
            return types.GenericAlias(type, argument)

    return {
        "isinstance": is_instance,
        "hasattr": lambda thing, name: hasattr(in_eager(thing), name),
        "type": Type("type", (type,), {"plain": type}),
    }


def _from_math(recorder: Recorder, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not recorder.is_recording_here():
        return fn(*args, **kwargs)
    if len(args) == 1 and isinstance(args[0], Tensor) and recorder.changes(args[0]):
        if fn.__name__ in ("exp", "log", "sqrt", "sin", "cos", "tanh") and args[0].is_floating_point():
            return getattr(args[0].item(), fn.__name__)()
    elif not kwargs and any(type(arg) is Number or type(arg) in SYMBOLIC for arg in args):
        form = f"math.{fn.__name__}({', '.join(['{}'] * len(args))})"
        if (made := computed(recorder, form, fn, *args)) is not NotImplemented:
            return made
    return fn(*args, **kwargs)


@contextmanager
def symbolic_conversions(
    recorder: Recorder, scopes: Iterable[Scope], items: Collection[int], converts: bool
) -> Iterator[None]:
    """`items` are the ids of the tensors that stand for floats from `.item()`.

    Unless it `converts`, `int`, `float`, `len` and `math` stay Python's own, and fix what they are given.
    """
    builtins = _questions(items)
    replacements: dict[int, Any] = {}
    if converts:
        builtins["len"] = _length
        for plain, symbolic in ((int, torch.SymInt), (float, torch.SymFloat)):
            members = {"plain": plain, "symbolic": symbolic, "recorder": recorder}
            builtins[plain.__name__] = _Conversion(plain.__name__, (plain,), members)
        functions = {
            name: partial(_from_math, recorder, fn)
            for name, fn in vars(math).items()
            if type(fn) is type(len)
        }
        replacements = {id(getattr(math, name)): fn for name, fn in functions.items()}
        replacements[id(math)] = types.SimpleNamespace(**{**vars(math), **functions})
    with ExitStack() as stack:
        for scope, names in scopes:
            for name in names:
                if name not in scope and name in builtins:
                    stack.callback(scope.pop, name, None)
                    scope[name] = builtins[name]
                elif id(scope.get(name)) in replacements:
                    stack.callback(scope.update, {name: scope[name]})
                    scope[name] = replacements[id(scope[name])]
        yield


@contextmanager
def noted_comparisons(recorder: Recorder) -> Iterator[None]:
    """A symbolic size is taken to be at least 2, so `if n == 0` adds no guard. This keeps such tests."""

    def noting(compare: Callable[..., Any], sign: str, depth: int = 1) -> Callable[..., Any]:
        def method(size: Any, other: Any) -> Any:
            answer, file = compare(size, other), sys._getframe(depth).f_code.co_filename
            is_model_code = file.startswith(_MODEL_CODE) or not is_machinery(file)
            if is_model_code and type(other) in (int, float, *SYMBOLIC):
                source = f"(({frozen(size)!r}) {sign} ({frozen(other)!r})) == {bool(example_of(answer))}"
                recorder.found.comparisons[source.replace("inf", "math.inf")] = None
                return bool(answer)  # as `(n > 1) is True` needs
            return answer

        return method

    with ExitStack() as stack:
        for kind in (torch.SymInt, torch.SymFloat):
            for name, sign in COMPARISONS.items():
                stack.enter_context(
                    patch.object(kind, f"__{name}__", noting(vars(kind)[f"__{name}__"], sign))
                )
        unequal = noting(torch.SymInt.__ne__, "!=", depth=2)
        stack.enter_context(patch.object(torch.SymInt, "__bool__", lambda size: bool(unequal(size, 0))))
        yield
