"""Writing a file whole or not at all."""

import os
from collections.abc import Iterable
from pathlib import Path


def replace_file(path: Path, content: bytes, *, durable: bool = False) -> None:
    """In one step, so that a reader never meets half of it. If `durable`, nor does a loss of power."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def without_folders(content: bytes, folders: Iterable[str]) -> bytes:
    """Each of these paths is overwritten in place, so that the offsets of a binary file still hold."""
    for folder in sorted(map(os.fsencode, folders), key=len, reverse=True):
        content = content.replace(folder + b"/", b"_" * len(folder) + b"/")
    return content
