"""Which attributes and globals running code could have read, so that the others need no guard."""

import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType
from typing import Any

import sympy
import torch

from gradgauge.errors import is_user_file
from gradgauge.joint.ir.lines import COMPILER_FOLDERS

_STANDARD = sysconfig.get_path("stdlib")
_TORCH = Path(torch.__file__).parent
_MACHINERY = tuple(
    map(
        str,
        (*COMPILER_FOLDERS, Path(sympy.__file__).parent, _TORCH / "_", _TORCH / "fx", _TORCH / "utils"),
    )
)
_READS_BY_NAME = frozenset(
    {"getattr", "hasattr", "vars", "globals", "dir", "eval", "exec", "__dict__", "__getattribute__"}
    | {"attrgetter", "asdict", "astuple", "copy", "deepcopy", "replace", "format", "getmembers", "dumps"}
)


class UsedNames:
    """`name in mentions` is true unless no code that ran could have read that name."""

    def __init__(self) -> None:
        self._codes: set[CodeType] = set()

    @contextmanager
    def listening(self) -> Iterator[None]:
        def note(frame: Any, event: str, _: Any) -> None:
            self._codes.add(frame.f_code)

        previous = sys.gettrace()
        sys.settrace(note)
        try:
            yield
        finally:
            sys.settrace(previous)

    def __contains__(self, name: str) -> bool:
        for code in self._codes:
            file = code.co_filename
            standard = file.startswith(("<frozen", _STANDARD)) and "site-packages" not in file
            if is_user_file(file) or not (standard or file.startswith(_MACHINERY)):
                if name in code.co_names or name in code.co_consts:
                    return True
                if not file.startswith(f"{_TORCH}/") and _READS_BY_NAME.intersection(code.co_names):
                    return True
        return False
