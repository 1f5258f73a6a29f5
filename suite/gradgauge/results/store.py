"""The results file: strict JSON, written whole or not at all."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from gradgauge.errors import UsageError
from gradgauge.results.rows import Results
from gradgauge.util.files import replace_file

FORMAT = 1
FILE_NAME = "results.json"
LARGEST_FILE_MIB = 128
DEEPEST_NESTING = 32

_SCHEMA = TypeAdapter(Results)
_LEFT_OUT_IF_NONE = ("environment", "sway")  # so that a file without them is written back as it was


def dumps(results: Results) -> str:
    document = {"format": FORMAT, **_plain(results)}
    for rows in ("cells", "timings", "measurements"):
        for row in document[rows]:
            for key in _LEFT_OUT_IF_NONE:
                if key in row and row[key] is None:
                    del row[key]
    return json.dumps(document, allow_nan=False, indent=1) + "\n"


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def save_results(results: Results, path: Path) -> None:
    try:
        replace_file(path, dumps(results).encode(), durable=True)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. What was written before is intact. "
            "Free some space or choose another output folder."
        ) from error


def load_results(path: str | os.PathLike[str]) -> Results:
    """Read a results file, or the one in an output folder."""
    file = Path(path).expanduser()
    if file.is_dir():
        file /= FILE_NAME
    document = _parse(file)
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1 or "cells" not in document:
        raise UsageError(
            f"{file} holds no gradgauge results. Give a {FILE_NAME} from `gradgauge run` or `check`."
        )
    if version > FORMAT:
        raise UsageError(
            f"{file} has format {version}, and this release reads up to {FORMAT}. Upgrade gradgauge."
        )
    try:
        return _SCHEMA.validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise UsageError(f"{file} is damaged at {where}: {first['msg']}. Mend it, or run again.") from None


def _parse(file: Path) -> Any:
    too_deep = UsageError(f"{file} nests deeper than {DEEPEST_NESTING} levels, so it is no results file.")
    try:
        with file.open("rb") as stream:
            raw = stream.read((LARGEST_FILE_MIB << 20) + 1)
        if len(raw) > LARGEST_FILE_MIB << 20:
            raise UsageError(
                f"{file} is larger than {LARGEST_FILE_MIB} MiB. Split the sweep into several runs."
            )
        document = json.loads(raw)  # from bytes, json recognises a BOM and UTF-16
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Give the path of a {FILE_NAME}.") from None
    except RecursionError:
        raise too_deep from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UsageError(
            f"{file} is cut short or is not JSON ({error}). Copy it again, or run again."
        ) from None
    level = [document]
    for _ in range(DEEPEST_NESTING):
        containers = (node for node in level if isinstance(node, dict | list))
        level = [item for node in containers for item in (node.values() if isinstance(node, dict) else node)]
    if level:
        raise too_deep
    return document
