"""What the watched callables of one program share."""

import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from gradgauge import compat
from gradgauge.watching.draws import rewinder
from gradgauge.watching.ledger import Ledger


@dataclass
class Session:
    """One command, or one call of `watch`.

    Attributes:
        ledger: Opens the output folder. Without `saves`, only a fault does so.
        names: How many callables have each name.
        waiting: The checks whose backward has not come: what ends each, and a weak reference to its tap.
    """

    every: int
    ledger: Callable[[], Ledger]
    warn: Callable[[str], None]
    saves: bool = True
    warns_of_skips: bool = False
    names: Counter[str] = field(default_factory=Counter)
    waiting: dict[int, tuple[Callable[[], None], Callable[[], object]]] = field(default_factory=dict)
    process: int = field(default_factory=os.getpid)

    def settle(self, *, everything: bool = False) -> None:
        """Judge the outputs of the calls that no backward will follow."""
        for finish, tap in list(self.waiting.values()):
            if everything or tap() is None:
                finish()


class _Thread(threading.local):
    is_inside = False  # a compiled call, or gradgauge's own work
    is_judging = False
    before_compile: Callable[[], None] | None = None


THREAD = _Thread()


def unwatched(run: Callable[[], Any], before_compile: Callable[[], None] | None = None) -> Any:
    """`before_compile` is called if Dynamo starts to compile before any of the user's code has run."""
    if before_compile:
        compat.on_compile_start(_at_compile_start)
    THREAD.is_inside, THREAD.before_compile = True, before_compile
    try:
        return run()
    finally:
        THREAD.is_inside, THREAD.before_compile = False, None


def _at_compile_start(*_: object) -> None:
    act, THREAD.before_compile = THREAD.before_compile, None
    if act and compat.is_compiling_first_frame():
        act()


@contextmanager
def aside() -> Iterator[None]:
    """Step out of whatever the training loop is inside of, and leave its random state as it was."""
    outer, rewind = (THREAD.is_inside, THREAD.is_judging), rewinder()
    THREAD.is_inside = THREAD.is_judging = True
    try:
        with (
            warnings.catch_warnings(),
            compat.isolated(),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda" if torch.cuda.is_initialized() else "cpu", enabled=False),
        ):
            warnings.simplefilter("ignore")  # the program's filter could turn a warning into an error
            yield
    finally:
        rewind()
        THREAD.is_inside, THREAD.is_judging = outer
