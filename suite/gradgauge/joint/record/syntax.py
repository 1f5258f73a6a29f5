"""What the source says of a line that runs: whether its errors are caught, or its text is only shown."""

import ast
import linecache
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from types import CodeType
from typing import Any

from gradgauge.joint.ir.lines import is_machinery

_RAISED_ON_DATA = re.compile(
    r"\b((Base)?Exception|_?(Runtime|Index|Lookup|Value|LinAlg|Arithmetic|ZeroDivision|Overflow)Error)\b"
)
_SHOWS_TEXT = re.compile(r"(^|\.)(p?print|debug|info|warn|warning|warning_once|error|_check\w*|_assert)$")

Finder = Callable[[Any], list[ast.stmt]]


def _goes_on(handler: ast.ExceptHandler) -> bool:
    catches = handler.type is None or _RAISED_ON_DATA.search(ast.unparse(handler.type))
    jumps = any(isinstance(x, ast.Return | ast.Continue | ast.Break) for x in ast.walk(handler))
    return bool(catches) and (jumps or not isinstance(handler.body[-1], ast.Raise))


def _handled(node: Any) -> list[ast.stmt]:
    if isinstance(node, ast.With):
        managers = map(ast.unparse, node.items)
        return node.body if any("suppress(" in x and _RAISED_ON_DATA.search(x) for x in managers) else []
    return node.body if isinstance(node, ast.Try) and any(map(_goes_on, node.handlers)) else []


def _shown(node: Any) -> list[ast.stmt]:
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    return [node] if is_call and _SHOWS_TEXT.search(ast.unparse(node.value.func)) else []


@lru_cache(maxsize=256)
def _blocks(source: str, find: Finder) -> list[range]:
    with suppress(SyntaxError):  # the file has been edited since it was imported
        found: list[Any] = list(filter(None, map(find, ast.walk(ast.parse(source)))))
        return [range(body[0].lineno, body[-1].end_lineno + 1) for body in found]
    return []


@lru_cache(maxsize=4096)
def handled_lines(file: str, code: CodeType) -> frozenset[int]:
    """Those of the code's lines at which an error that the data causes would be caught."""
    blocks = [] if is_machinery(file) else _blocks("".join(linecache.getlines(file)), _handled)
    own = [x for x in blocks if code.co_firstlineno not in x]  # not one in which it is only defined
    return frozenset(line for *_, line in code.co_lines() if line and any(line in x for x in own))


def only_shows_text(file: str, line: int) -> bool:
    """Whether the line is part of a statement such as `print(...)` or `logger.debug(...)`."""
    return any(line in block for block in _blocks("".join(linecache.getlines(file)), _shown))
