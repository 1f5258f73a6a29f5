"""Which of a call's state the Python code of its backward can read."""

import types
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradgauge.base.objects import holders
from gradgauge.base.objects.introspection import mentioned_names
from gradgauge.base.objects.snapshot import name_of
from gradgauge.base.objects.walk import ATOMS, edges
from gradgauge.joint.autograd.guard import StateRead
from gradgauge.joint.call import CallInputs


def state_read(
    call: CallInputs, ran: Sequence[tuple[types.CodeType, dict[str, Any], list[Any]]]
) -> list[StateRead]:
    """`ran` has each code with its globals and arguments. An attribute is followed if any code names it."""
    names = {name for code, _, _ in ran for name in (*mentioned_names(code), *code.co_freevars)}
    names |= {text for code, _, _ in ran for text in code.co_consts if type(text) is str}  # for getattr
    waiting = [value for _, _, given in ran for value in given]
    waiting += [scope.get(name) for code, scope, _ in ran for name in mentioned_names(code, "GLOBAL")]
    by_name = {id(scope) for _, scope, _ in ran}
    seen: dict[int, Any] = {}
    while waiting:
        if type(thing := waiting.pop()) in ATOMS or isinstance(thing, Tensor) or id(thing) in seen:
            continue
        seen[id(thing)] = thing
        by_name.add(id(getattr(thing, "__dict__", None)))
        if isinstance(thing, types.ModuleType):
            waiting += [value for name, value in vars(thing).items() if name in names]
        elif not isinstance(thing, types.FunctionType):  # it is among `ran` if it is called
            is_container = isinstance(thing, holders.CONTAINERS)
            followed = (
                x for x in edges(thing) if is_container or not x.name or x.name in names or x.name[0] == "_"
            )
            waiting += [edge.value for edge in followed]
    found = []
    for place, (holder, path) in enumerate(zip(call.holders, call.holder_paths, strict=True)):
        owner = holder.owner if isinstance(holder, holders.Fields) else holder
        keys = [key for key, _ in holders.items(holder) if type(key) is str and key in names]
        if type(owner) is types.CellType:
            found += [StateRead(place, None, name_of(path))] if name_of(path) in names else []
        elif keys and (id(owner) in by_name or id(owner) in seen):
            found.append(StateRead(place, names, " or ".join(name_of((path, key)) for key in keys)))
        elif holder is owner and id(owner) in seen and not _is_registry(path):
            found.append(StateRead(place, None, name_of(path)))
    return found


def _is_registry(path: Any) -> bool:
    """Whether it is one of the dicts in which a module keeps its parameters, submodules and hooks."""
    return type(path[-1]) is str and path[-1].startswith("_")
