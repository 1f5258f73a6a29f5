"""Repairing Inductor's own cache. Inductor trusts any file that has the right name, and loads it."""

import hashlib
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from gradgauge.base import compat
from gradgauge.base.util.files import replace_file
from gradgauge.joint.autograd import disk

_HASHED_BYTES = 2**22  # a precompiled header is far larger, and its start and size must do


def _products(source: Path) -> list[Path]:
    return [path for path in (source.with_suffix(".so"), Path(f"{source}.gch")) if path.exists()]


def _fingerprint(path: Path) -> tuple[int, bytes]:
    with path.open("rb") as file:
        return path.stat().st_size, hashlib.sha256(file.read(_HASHED_BYTES)).digest()


def _is_sound(product: Path) -> bool:
    """One that another program built is judged by its header: loading a truncated library is a crash."""
    if (known := disk.read("product", str(product))) is not None:
        return known == _fingerprint(product)
    with product.open("rb") as file:
        header = file.read(64)
    if len(header) == 64 and header.startswith(b"\x7fELF"):
        start, size, count = struct.unpack_from("<Q10xHH", header, 40)
        return product.stat().st_size >= start + size * count
    return header.startswith((b"gpch", b"CPCH", b"\xcf\xfa\xed\xfe"))


@contextmanager
def repairing() -> Iterator[None]:
    """For each source that Inductor writes meanwhile, replace a damaged copy and delete damaged products."""
    codecache, sources = compat.inductor_codecache(), []
    original = codecache.write

    def write(content: str | bytes, *args: Any, **kwargs: Any) -> Any:
        key, name = original(content, *args, **kwargs)
        source, raw = Path(name), content.encode() if isinstance(content, str) else content
        if source.read_bytes().strip() != raw.strip():
            replace_file(source, raw)
        for product in _products(source):
            if not _is_sound(product):
                product.unlink(missing_ok=True)
        sources.append(source)
        return key, name

    with patch.object(codecache, "write", write):
        yield
    for source in sources:
        for product in _products(source):
            with suppress(OSError):
                disk.write("product", str(product), entry=_fingerprint(product))
