"""A line on standard error while a build takes long, so that it is not taken for a hang."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 30.0


@contextmanager
def announced(what: str) -> Iterator[None]:
    is_over = threading.Event()

    def announce() -> None:
        seconds = 0.0
        while not is_over.wait(_QUIET_SECONDS):
            seconds += _QUIET_SECONDS
            print(f"gradgauge is still {what}, after {seconds:g} s.", file=sys.stderr, flush=True)

    (thread := threading.Thread(target=announce, daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
