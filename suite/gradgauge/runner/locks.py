"""Locks between processes. The kernel releases them when their holder dies."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from gradgauge.base.util import machine
from gradgauge.errors import UsageError


@contextmanager
def locked(file: Path) -> Iterator[None]:
    lock = FileLock(file)
    try:
        file.parent.mkdir(exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise UsageError(
            f"Cannot open the lock {file}: {error.strerror or error}. "
            f"If no run is using it, remove {error.filename or file}; or make it writable."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _lock_folder() -> Path:
    # Schedulers give each job a TMPDIR of its own, where no other job would see its locks.
    shared = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return Path(shared) / f"gradgauge-locks-{os.getuid() if hasattr(os, 'getuid') else 0}"


def turn_at(file: Path) -> AbstractContextManager[None]:
    """Wait until no other run on this machine changes this file of the user's."""
    return locked(_lock_folder() / hashlib.sha256(os.fsencode(file.resolve())).hexdigest()[:16])


@contextmanager
def timing_turn(device: str) -> Iterator[None]:
    """Wait until no other run takes timings on these cores or this GPU."""
    resources = [f"core-{core}" for core in machine.cores()]
    if device.startswith("cuda"):
        index = int(device.partition(":")[2] or 0)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        resources.append(f"gpu-{(visible[index].strip() if index < len(visible) else '') or index}")
    folder = _lock_folder()
    with ExitStack() as stack:
        for resource in resources:  # always in one order, so that two runs cannot wait for each other
            stack.enter_context(locked(folder / resource))
        yield


def take_turns(lock: Path) -> Callable[[], None]:
    """For timings that compile side by side. What it gives waits until this process alone is at work.

    The lock is held until the process ends, since taking CUDA down would disturb the next timing.
    """
    import fcntl

    fcntl.flock(file := os.open(lock, os.O_CREAT | os.O_RDWR), fcntl.LOCK_SH)
    return lambda: fcntl.flock(file, fcntl.LOCK_EX)
