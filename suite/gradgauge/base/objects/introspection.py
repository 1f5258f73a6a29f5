"""What a callable's signature and code say about it."""

import dis
import inspect
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType
from typing import Any

from torch import nn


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


@cache
def mentioned_names(code: CodeType, ending: str = "") -> tuple[str, ...]:
    """The names in instructions whose own name has this ending, such as `GLOBAL`."""
    steps = (step for inner in nested_codes(code) for step in dis.get_instructions(inner))
    return tuple(
        dict.fromkeys(s.argval for s in steps if s.opcode in dis.hasname and s.opname.endswith(ending))
    )
