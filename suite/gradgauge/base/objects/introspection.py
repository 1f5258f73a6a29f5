"""What a callable's signature and code say about it."""

import dis
import gc
import inspect
import os
from collections.abc import Callable, Collection, Iterator
from functools import cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from torch import nn

_OLDEST = os.walk  # made before any code of the user's


def positional_names(fn: Callable[..., Any]) -> tuple[str, ...]:
    """Empty for a built-in or scripted callable, which has no signature."""
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).parameters.values()
    except (TypeError, ValueError, AttributeError):
        return ()
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of each function or comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)


def functions_of(codes: Collection[CodeType]) -> list[FunctionType]:
    """Every function with one of these codes. It searches the whole heap, which is slow."""
    found = gc.get_referrers(_OLDEST.__code__, *codes)
    if not any(holder is _OLDEST for holder in found):  # `gc.freeze()` has hidden the older objects
        gc.collect()  # or this garbage would be frozen too
        gc.unfreeze()
        found = gc.get_referrers(*codes)
        gc.freeze()
    return [holder for holder in found if type(holder) is FunctionType and holder is not _OLDEST]


def reads_a_class(code: CodeType) -> bool:
    """By a pattern such as `case float():`, or by the `__class__` of something other than `self`."""
    return any(
        step.opname == "MATCH_CLASS"
        or (step.opname == "LOAD_ATTR" and step.argval == "__class__" and before.argval != "self")
        for before, step in pairwise(dis.get_instructions(code))
    )


@cache
def mentioned_names(code: CodeType, ending: str = "") -> tuple[str, ...]:
    """The names in instructions whose own name has this ending, such as `GLOBAL`."""
    steps = (step for inner in nested_codes(code) for step in dis.get_instructions(inner))
    return tuple(
        dict.fromkeys(s.argval for s in steps if s.opcode in dis.hasname and s.opname.endswith(ending))
    )
