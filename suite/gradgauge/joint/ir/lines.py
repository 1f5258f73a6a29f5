"""The user's line behind an op or a refusal."""

import linecache
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch

from gradgauge.errors import UsageError, is_user_file, summarise

_PACKAGE = Path(__file__).parents[2]
COMPILER_FOLDERS = tuple(str(_PACKAGE / part) for part in ("joint", "objects", "compat.py"))
_PLUMBING = (str(Path(torch.__file__).parent) + "/", *COMPILER_FOLDERS, "<")
_SUBSTITUTE = str(_PACKAGE / "joint" / "frontend" / "substitute.py")


@dataclass(frozen=True)
class SourceLine:
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}"

    def as_traceback(self) -> str:
        source = linecache.getline(self.file, self.number).strip()
        return f'  File "{self.file}", line {self.number}, in {self.function}\n    {source}\n'


class Refusal(UsageError):
    """The function does something that a graph cannot reproduce."""


def _telling(frames: Iterable[tuple[FrameType, int]]) -> SourceLine | None:
    """The innermost line of the user's, or failing that of a model from a library."""
    fallback = None
    for frame, number in frames:
        code = frame.f_code
        if code.co_filename == _SUBSTITUTE:  # beyond it are the callers of the compiled function
            break
        if is_user_file(code.co_filename):
            return SourceLine(code.co_filename, number, code.co_name)
        if fallback is None and not code.co_filename.startswith(_PLUMBING):
            fallback = SourceLine(code.co_filename, number, code.co_name)
    return fallback


def current_line() -> SourceLine | None:
    return _telling(traceback.walk_stack(sys._getframe(1)))


def refusal(cause: str, remedy: str, line: SourceLine | None = None) -> Refusal:
    line = line or current_line()
    return Refusal(f"Cannot compile{f' {line}' if line else ''}: {cause}. {remedy}.")


def as_refusal(error: Exception) -> Refusal:
    """An error from tracing code that runs in eager."""
    if isinstance(error, Refusal):
        return error
    line = _telling(reversed(list(traceback.walk_tb(error.__traceback__))))
    cause = f"it cannot be traced without real data ({summarise(error).rstrip('.')})"
    return refusal(cause, "Move that step out of the compiled function, or write it with tensor ops", line)
