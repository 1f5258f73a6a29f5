"""The disk cache. Keys are made from whole programs, so an entry cannot go stale."""

import hashlib
import os
import pickle
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from gradgauge.base import compat
from gradgauge.base.util.files import private_folder, replace_file

_DIGEST_BYTES = 32


@cache
def source_digest() -> str:
    """Of the code that makes and reads builds. The version number stays the same from commit to commit."""
    package, digest = Path(__file__).parents[2], hashlib.sha256()
    files = [file for part in ("base", "engines", "joint") for file in (package / part).rglob("*.py")]
    for file in sorted(files):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _file(key: tuple[Any, ...]) -> Path:
    """An entry is a pickle, and reading it runs code."""
    folder = Path(os.environ.get("GRADGAUGE_CACHE_DIR") or compat.compiler_cache() / "gradgauge")
    return (
        private_folder(folder)
        / hashlib.sha256(repr((source_digest(), torch.__version__, key)).encode()).hexdigest()
    )


def read(*key: Any) -> Any:
    """None for an entry that is missing or damaged."""
    try:
        raw = _file(key).read_bytes()
    except OSError:
        return None
    digest, body = raw[:_DIGEST_BYTES], raw[_DIGEST_BYTES:]
    return pickle.loads(body) if hashlib.sha256(body).digest() == digest else None


def write(*key: Any, entry: Any) -> None:
    """A cache that cannot be written costs only time."""
    body = pickle.dumps(entry)
    with suppress(OSError):
        replace_file(_file(key), hashlib.sha256(body).digest() + body)
