"""The line and the submodule behind an op or a refusal."""

import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from gradgauge.errors import Unfit, UsageError, is_user_file, summarise

_PACKAGE = Path(__file__).parents[2]
_TORCH = Path(torch.__file__).parent
COMPILER_FOLDERS = tuple(str(_PACKAGE / part) for part in ("joint", "base/objects", "engines", "base/compat"))
_PLUMBING = (f"{_TORCH}/", str(Path(traceback.__file__).with_name("contextlib.py")), *COMPILER_FOLDERS, "<")
_OPTIM = str(_TORCH / "optim")
_LAYERS = (str(_TORCH / "nn" / "modules"), str(_TORCH / "nn" / "utils"), _OPTIM)
_MODULE_CALLS = str(_TORCH / "nn" / "modules" / "module.py")
SUBSTITUTE = str(_PACKAGE / "joint" / "capture" / "substitute.py")
_NEEDS_DATA = re.compile(r"DataDependent|data pointer|data is not allocated|\.numpy\(\)|meta tensor")
_submodules: ContextVar[Mapping[int, str]] = ContextVar("submodules")


@dataclass(frozen=True)
class SourceLine:
    """`submodule` is the innermost one that was running, and `inner` the library's line, if there is one."""

    file: str
    number: int
    function: str
    submodule: str = ""
    inner: str = ""

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def described(self) -> str:
        parts = [self.submodule and f"in submodule {self.submodule}", self.inner and f"at {self.inner}"]
        return f"{self} ({', '.join(filter(None, parts))})" if any(parts) else str(self)

    def as_traceback(self) -> str:
        return f'  File "{self.file}", line {self.number}, in {self.function}\n    {self.source}\n'


class Refusal(UsageError):
    """The function does something that a graph cannot reproduce. Unless it `recurs`, only this call does."""

    cause, remedy, recurs = "", "", True
    line: SourceLine | None = None


class Stopped(BaseException):
    """Carries a refusal out of the user's code, past that code's own handlers."""


@contextmanager
def naming(submodules: Mapping[int, str]) -> Iterator[None]:
    """Lines found meanwhile name these submodules, which are given by id."""
    token = _submodules.set(submodules)
    try:
        yield
    finally:
        _submodules.reset(token)


def is_machinery(file: str) -> bool:
    """Whether it is torch's or the compiler's, and so no part of a model."""
    return file.startswith((f"{_TORCH}/", *COMPILER_FOLDERS))


def in_an_optimiser() -> bool:
    """Whether one of torch's optimisers is running, and not a closure that it has called."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((x for x in files if x.startswith(_OPTIM) or not is_machinery(x)), "").startswith(_OPTIM)


def _telling(frames: Iterable[tuple[FrameType, int]]) -> SourceLine | None:
    """The innermost line of the user's, or failing that of a model from a library."""
    user, library, submodule, names = None, None, None, _submodules.get({})
    for frame, number in frames:
        file = frame.f_code.co_filename
        if file == SUBSTITUTE or (user and submodule is not None):  # beyond it are the function's callers
            break
        if file == _MODULE_CALLS:
            submodule = names.get(id(frame.f_locals.get("self"))) if submodule is None else submodule
        elif not user and is_user_file(file):
            user = (file, number, frame.f_code.co_name)
        elif not (user or library) and (file.startswith(_LAYERS) or not file.startswith(_PLUMBING)):
            library = (file, number, frame.f_code.co_name)
    if (main := user or library) is None:
        return None
    return SourceLine(*main, submodule or "", str(SourceLine(*library)) if user and library else "")


def current_line() -> SourceLine | None:
    return _telling(traceback.walk_stack(sys._getframe(1)))


def first_line(fn: Any) -> SourceLine | None:
    """Where a function, a method or a module's forward is defined."""
    code = getattr(inspect.unwrap(getattr(fn, "forward", fn)), "__code__", None)
    return SourceLine(code.co_filename, code.co_firstlineno, code.co_name) if code else None


def located(line: SourceLine | None) -> str:
    """The end of a sentence: ` at model.py:12`, or nothing."""
    return f" at {line.described()}" if line else ""


def refusal(cause: str, remedy: str, line: SourceLine | None = None) -> Refusal:
    line = line or current_line()
    error = Refusal(f"Cannot compile{f' {line.described()}' if line else ''}: {cause}. {remedy}.")
    error.cause, error.remedy, error.line = cause, remedy, line
    return error


def higher_order(op: Any) -> Refusal:
    return refusal(f"{op.name()} is a higher-order op", "Write it with plain ops or Python control flow")


def as_refusal(error: Exception) -> Refusal:
    """An error from tracing code that runs in eager."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, Unfit):
        return refusal(str(error), "Make the first call before other threads start")
    line = _telling(reversed(list(traceback.walk_tb(error.__traceback__))))
    summary = summarise(error).rstrip(".")
    needs_data = _NEEDS_DATA.search(summary)
    cause = "it cannot be traced without real data" if needs_data else "it fails on fake tensors"
    remedy = "Move that step out of the compiled function, or write it with other tensor ops"
    return refusal(f"{cause} ({summary})", remedy, line)
