"""Expressions that reach the case's objects in a script, where the case is built anew."""

import functools
import inspect
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from gradgauge.case import Case
from gradgauge.objects import pytree
from gradgauge.repro.source.bundle import Bundle

_ATOMS = (str, bytes, int, float, complex, type(None), Tensor, types.ModuleType)


def paths(case: Case, wanted: Iterable[Any], bundle: Bundle) -> dict[int, str]:
    """By `id`, the shortest expression for each thing that can be reached. The callable's own come first."""
    missing = {id(thing) for thing in wanted}
    found: dict[int, str] = {}
    seen: dict[int, Any] = {}  # holds the objects, so that no id is reused
    given = [("given.args", case.args), ("given.kwargs", case.kwargs), ("given.loss", case.loss)]
    for roots in ([("model", case.fn)], given):
        queue: deque[tuple[str, Any]] = deque(roots)
        while queue and missing:
            path, thing = queue.popleft()
            if id(thing) in missing:
                missing.remove(id(thing))
                found[id(thing)] = path
            if id(thing) not in seen and not isinstance(thing, _ATOMS):
                seen[id(thing)] = thing
                queue.extend(_members(path, thing, bundle))
    return found


def _members(path: str, thing: Any, bundle: Bundle) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, types.FunctionType):
        yield from _variables(path, thing, bundle)
    elif isinstance(thing, types.MethodType):
        yield from ((f"{path}.__self__", thing.__self__), (f"{path}.__func__", thing.__func__))
    elif isinstance(thing, functools.partial):
        yield from ((f"{path}.{name}", getattr(thing, name)) for name in ("func", "args", "keywords"))
    elif isinstance(thing, type):
        if bundle.name_of(thing.__module__, ""):
            yield from ((f"{path}.{name}", getattr(thing, name, None)) for name in vars(thing))
    elif isinstance(thing, Mapping | list | tuple):
        held = pytree.children(thing).items()
        yield from ((f"{path}[{key!r}]", child) for key, child in held if isinstance(key, str | int))
    else:
        members = vars(thing) if isinstance(thing, nn.Module) else pytree.children(thing)
        yield from ((f"{path}.{name}", child) for name, child in members.items() if str(name).isidentifier())
        yield f"type({path})", type(thing)


def _variables(path: str, function: types.FunctionType, bundle: Bundle) -> Iterator[tuple[str, Any]]:
    try:
        closure = inspect.getclosurevars(function).nonlocals
    except ValueError:  # an empty cell
        closure = {}
    yield from ((f"enclosed({path}, {name!r})", value) for name, value in closure.items())
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    names = [name for code in codes for name in code.co_names]
    scopes = [function.__globals__]
    for scope in scopes:
        for name in names:
            if name in scope and (expression := bundle.name_of(scope.get("__name__", ""), name)):
                yield expression, scope[name]
                if isinstance(scope[name], types.ModuleType) and all(
                    vars(scope[name]) is not s for s in scopes
                ):
                    scopes.append(vars(scope[name]))
