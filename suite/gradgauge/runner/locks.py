"""Locks between processes. The kernel releases them when their holder dies."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from gradgauge.util import machine


def _lock_folder() -> Path:
    # Schedulers give each job a TMPDIR of its own, where no other job would see its locks.
    shared = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    folder = Path(shared) / f"gradgauge-locks-{os.getuid() if hasattr(os, 'getuid') else 0}"
    folder.mkdir(exist_ok=True)
    return folder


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
            stack.enter_context(FileLock(folder / resource))
        yield
