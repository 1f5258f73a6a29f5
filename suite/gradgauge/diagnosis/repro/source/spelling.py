"""A call that `TorchFunctionMode` saw, spelt as a person would write it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import resolve_name

from gradgauge.base import compat
from gradgauge.diagnosis.repro.source.literals import Unwritable

_METHOD = "torch.Tensor."
_NAMESPACES = ("torch", "torch.nn.functional", "torch.linalg", "torch.special", "torch.fft", "torch.autograd")
_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "matmul": "@",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}


def public_name(function: Any) -> str:
    if isinstance(function, compat.OPERATORS):
        return f"torch.ops.{function}"
    short = getattr(function, "__name__", "")
    for namespace in _NAMESPACES:
        home: Any = torch
        for part in namespace.split(".")[1:]:
            home = getattr(home, part)
        if vars(home).get(short) is function:
            return f"{namespace}.{short}"
    return resolve_name(function) or (_METHOD + short if hasattr(torch.Tensor, short) else "")


def short_name(name: str) -> str:
    """As in `as_strided`."""
    name = name.removesuffix(".__get__").removesuffix(".__set__")
    if not name.startswith("torch.") or name.startswith("torch.ops."):
        return name.removeprefix("torch.ops.")
    last = name.rpartition(".")[2]
    return last.strip("_") if last.startswith("__") else last


def spelt(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], write: Callable[[Any], str]) -> str:
    """`write` is called for the arguments in the order in which they appear."""
    if not name:
        raise Unwritable("an op has no public name")
    if not name.startswith(_METHOD):
        return f"{name}({_arguments(args, kwargs, write)})"
    method, (first, *rest) = name.removeprefix(_METHOD), args
    bare = short_name(name)
    if method.endswith(".__get__"):
        return f"{write(first)}.{bare}"
    if method.endswith(".__set__"):
        return f"{write(first)}.{bare} = {write(rest[0])}"
    if bare in ("getitem", "setitem"):
        item = f"{write(first)}[{_index(rest[0], write)}]"
        return item if bare == "getitem" else f"{item} = {write(rest[1])}"
    if len(rest) == 1 and not kwargs:
        if bare in _OPERATORS:
            return f"{write(first)} {_OPERATORS[bare]} {write(rest[0])}"
        if method.startswith("__r") and bare[1:] in _OPERATORS:
            return f"({write(rest[0])}) {_OPERATORS[bare[1:]]} {write(first)}"
    return (
        f"~{write(first)}"
        if bare == "invert"
        else f"{write(first)}.{method}({_arguments(rest, kwargs, write)})"
    )


def _arguments(args: Sequence[Any], kwargs: Mapping[str, Any], write: Callable[[Any], str]) -> str:
    return ", ".join([*map(write, args), *(f"{key}={write(value)}" for key, value in kwargs.items())])


def _index(index: Any, write: Callable[[Any], str]) -> str:
    if isinstance(index, slice):
        parts = ["" if part is None else write(part) for part in (index.start, index.stop, index.step)]
        return ":".join(parts).removesuffix(":")
    return (
        ", ".join(_index(part, write) for part in index) if type(index) is tuple and index else write(index)
    )
