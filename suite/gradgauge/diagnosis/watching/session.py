"""What the watched callables of one program share."""

import atexit
import multiprocessing.util
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from gradgauge.base import compat
from gradgauge.diagnosis.watching.hiding import signals_deferred
from gradgauge.diagnosis.watching.ledger import Ledger


@dataclass
class Session:
    """One command, or one call of `watch`.

    Attributes:
        ledger: Opens the output folder. Without `saves`, only a fault does so.
        names: How many callables have each name.
        waiting: The checks whose backward has not come: what ends each, and a weak reference to its tap.
        closers: Each saves the final result of one callable.
    """

    every: int
    ledger: Callable[[], Ledger]
    warn: Callable[[str], None]
    saves: bool = True
    warns_of_skips: bool = False
    names: Counter[str] = field(default_factory=Counter)
    waiting: dict[object, tuple[Callable[[], None], Callable[[], object]]] = field(default_factory=dict)
    closers: list[Callable[[], None]] = field(default_factory=list)
    process: int | None = None
    is_closed: bool = False

    def join(self, close: Callable[[], None]) -> None:
        """On a callable's first call in a process. A forked child does not go on with its parent's checks."""
        if self.process != os.getpid():
            self.process, self.waiting, self.closers, self.is_closed = os.getpid(), {}, [], False
            atexit.register(self.close)
            multiprocessing.util.Finalize(None, self.close, exitpriority=0)  # its children skip atexit
        self.closers.append(close)

    def close(self) -> None:
        with TURN.lock:
            if self.process == os.getpid() and not self.is_closed:
                self.settle(everything=True)
                self.is_closed = True
                for close in self.closers:
                    close()

    def settle(self, *, everything: bool = False) -> None:
        """Judge the outputs of the calls that no backward will follow."""
        for finish, tap in list(self.waiting.values()):
            if everything or tap() is None:
                finish()


class _Thread(threading.local):
    is_inside = False  # a compiled call, or gradgauge's own work
    is_judging = False
    before_compile: Callable[[], None] | None = None


class _Turn:
    """Checks take turns, and compiled calls on other threads wait for them: a replay sets torch's stance."""

    def __init__(self) -> None:
        self.lock, self.is_taken = threading.RLock(), False


THREAD, TURN = _Thread(), _Turn()
os.register_at_fork(after_in_child=TURN.__init__)  # type: ignore[misc]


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
def aside(on_error: Callable[[Exception], None] = lambda error: None) -> Iterator[None]:
    """Step out of whatever the training loop is inside of. An error in the block does not reach that loop."""
    with signals_deferred(), TURN.lock:
        outer = THREAD.is_inside, THREAD.is_judging, TURN.is_taken
        THREAD.is_inside = THREAD.is_judging = TURN.is_taken = True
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
        except Exception as error:
            on_error(error)
        finally:
            THREAD.is_inside, THREAD.is_judging, TURN.is_taken = outer
