"""Turning a file's bytes into results, or into a sentence, within bounded time and memory."""

import errno
import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import SchemaValidator

from gradgauge.errors import UsageError
from gradgauge.results.rows import Results

FORMAT = 1
FILE_NAME = "results.json"
LARGEST_FILE_MIB = 128
MOST_VALUES = 8_000_000  # real results of the largest size have about half as many
DEEPEST_NESTING = 32
_MOST_DIGITS = 300  # a longer integer fits no float


def _failing_fast(schema: Any) -> Any:
    """The schema, with every sequence stopping at its first bad item. Each error costs about a kilobyte."""
    if isinstance(schema, list):
        return [_failing_fast(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {key: _failing_fast(item) for key, item in schema.items()}
    return {**copy, "fail_fast": True} if copy.get("type") in ("list", "tuple") else copy


_SCHEMA = SchemaValidator(_failing_fast(TypeAdapter(Results).core_schema))


def read(file: Path, *, missing_ok: bool = False) -> bytes:
    try:
        with file.open("rb") as stream:
            raw = stream.read((LARGEST_FILE_MIB << 20) + 1)
    except OSError as error:
        if missing_ok and error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            return b""
        raise UsageError(f"Cannot read {file}: {error.strerror}. Give the path of a {FILE_NAME}.") from None
    if len(raw) > LARGEST_FILE_MIB << 20:
        raise UsageError(f"{file} is larger than {LARGEST_FILE_MIB} MiB. Split the sweep into several runs.")
    return raw


def parse(raw: bytes, origin: str) -> Results:
    """`origin` names the bytes in an error."""
    document = _document(raw, origin)
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1 or "cells" not in document:
        raise UsageError(
            f"{origin} holds no gradgauge results. Give a {FILE_NAME} from `gradgauge run` or `check`."
        )
    if version > FORMAT:
        raise UsageError(
            f"{origin} has format {version}, and this release reads up to {FORMAT}. Upgrade gradgauge."
        )
    try:
        return _SCHEMA.validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise UsageError(f"{origin} is damaged at {where}: {first['msg']}. Mend it, or run again.") from None


def _integer(digits: str) -> int:
    if len(digits) > _MOST_DIGITS:
        raise OverflowError(f"an integer of {len(digits):,} digits")
    return int(digits)


def _document(raw: bytes, origin: str) -> Any:
    # An empty list takes 3 bytes in the file and 64 in memory, so the file's size is no bound.
    if sum(map(raw.count, (b",", b"[", b"{"))) > MOST_VALUES:
        raise UsageError(
            f"{origin} holds more than {MOST_VALUES:,} values. "
            "If it is not damaged, split the sweep into several runs."
        )
    too_deep = UsageError(f"{origin} nests deeper than {DEEPEST_NESTING} levels, so it is no results file.")
    try:
        document = json.loads(raw, parse_int=_integer)
    except RecursionError:
        raise too_deep from None
    except MemoryError:
        raise UsageError(f"{origin} does not fit in memory. Split the sweep into several runs.") from None
    except OverflowError as error:
        raise UsageError(f"{origin} is damaged: it holds {error}. Mend it, or run again.") from None
    except ValueError as error:
        raise UsageError(
            f"{origin} is cut short or is not JSON ({error}). Copy it again, or run again."
        ) from None
    level = [document]
    for _ in range(DEEPEST_NESTING):
        containers = (node for node in level if isinstance(node, dict | list))
        level = [item for node in containers for item in (node.values() if isinstance(node, dict) else node)]
    if level:
        raise too_deep
    return document
