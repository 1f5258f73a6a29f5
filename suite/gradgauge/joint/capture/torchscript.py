"""TorchScript, interpreted in Python while tracing. Its own interpreter fixes every size that it reads."""

import operator
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from gradgauge.base import compat
from gradgauge.joint.capture.substitute import is_substituting
from gradgauge.joint.ir.lines import Stopped, refusal
from gradgauge.joint.ir.program import find_op

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "remainder": operator.mod,
    "list": list,
    "slice": lambda items, start, stop, step: items[start:stop:step],
}
_ON_ANYTHING: dict[str, Callable[..., Any]] = {
    "aten::size": lambda tensor, *dim: tensor.shape[dim[0]] if dim else list(tensor.shape),
    "aten::numel": lambda tensor: tensor.numel(),
    "aten::len": lambda thing: thing.shape[0] if isinstance(thing, torch.Tensor) else len(thing),
    "aten::append": lambda items, item: items.append(item) or items,
    "aten::__getitem__": operator.getitem,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::TupleIndex": operator.getitem,
    "prim::Uninitialized": lambda: None,
    "prim::unchecked_cast": lambda thing: thing,
}
_CPP_CLASS = "__torch__.torch.classes."
_STRUCTURE = (
    "prim::Constant",
    "prim::GetAttr",
    "prim::If",
    "prim::Loop",
    "prim::ListUnpack",
    "prim::TupleUnpack",
)


@cache
def _schema(text: str) -> Any:
    return compat.parse_schema(text)


def _is_understood(block: Any) -> bool:
    """Whether every node is known, or is an op that leaves the lists and dicts given to it unchanged."""
    for node in block.nodes():
        if node.kind() not in _STRUCTURE and node.kind() not in _ON_ANYTHING:
            if node.schema() == "(no schema)":
                return False
            arguments = _schema(node.schema()).arguments
            if any(a.alias_info and a.alias_info.is_write and str(a.type) != "Tensor" for a in arguments):
                return False
        if not all(map(_is_understood, node.blocks())):
            return False
    return True


def _run(block: Any, inputs: list[Any], values: dict[int, Any]) -> list[Any]:
    values.update(zip((value.unique() for value in block.inputs()), inputs, strict=True))
    for node in block.nodes():
        results = _results(node, [values[value.unique()] for value in node.inputs()], values)
        values.update(zip((value.unique() for value in node.outputs()), results, strict=False))
    return [values[value.unique()] for value in block.outputs()]


def _results(node: Any, args: list[Any], values: dict[int, Any]) -> list[Any]:
    kind = node.kind()
    if kind == "prim::Constant":
        return [node.output().toIValue()]
    if kind == "prim::GetAttr":
        return [args[0].getattr(node.s("name"))]
    if kind in ("prim::ListUnpack", "prim::TupleUnpack"):
        return list(args[0])
    if kind == "prim::If":
        return _run(list(node.blocks())[0 if args[0] else 1], [], values)
    if kind == "prim::Loop":
        most, going, *carried = args
        turn = 0
        while going and turn < most:
            going, *carried = _run(next(node.blocks()), [turn, *carried], values)
            turn += 1
        return carried
    if kind in _ON_ANYTHING:
        return [_ON_ANYTHING[kind](*args)]
    space, name = kind.split("::")
    if space == "aten" and name in _ON_NUMBERS and not any(isinstance(arg, torch.Tensor) for arg in args):
        return [_ON_NUMBERS[name](*args)]
    schema = _schema(node.schema())
    keywords = {spec.name: arg for spec, arg in zip(schema.arguments, args, strict=False) if spec.kwarg_only}
    made = find_op(f"{space}.{name}.{schema.overload_name or 'default'}")(
        *args[: len(args) - len(keywords)], **keywords
    )
    return list(made) if node.outputsSize() > 1 else [made]


def custom_ops(script: Any) -> list[Any]:
    """The ops outside ATen that a script function or method names."""
    try:
        graph = str(script.inlined_graph)
    except RuntimeError:  # it has none
        graph = _CPP_CLASS
    if _CPP_CLASS in graph:
        cause = f"its TorchScript code {script.name} uses a class that is written in C++"
        raise Stopped(refusal(cause, "Call that outside, and pass its result in"))
    names = set(re.findall(r"= (?!aten:|prim:)(\w+)::(\w+)\(", graph))
    return [getattr(getattr(torch.ops, namespace), name) for namespace, name in names]


@contextmanager
def interpreted() -> Iterator[None]:
    """Code with anything unknown in it runs in TorchScript as before."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(script: Any, *args: Any, **kwargs: Any) -> Any:
            graph = script.inlined_graph
            given = [script.owner, *args] if isinstance(script, torch.ScriptMethod) else list(args)
            if not (is_substituting() and _is_understood(graph)):
                return original(script, *args, **kwargs)
            given += [
                kwargs.get(spec.name, spec.default_value) for spec in script.schema.arguments[len(given) :]
            ]
            return _run(graph, given, {})[0]

        return call

    with compat.script_calls_wrapped(wrap):
        yield
