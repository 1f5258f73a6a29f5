"""The results file, which is strict JSON and is written whole or not at all, and its journal.

The journal lies beside a large file while a run adds to it. Each of its lines is a small results document.
"""

import dataclasses
import io
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gradgauge.base.util.files import replace_file
from gradgauge.errors import UsageError
from gradgauge.results.parsing import FILE_NAME, FORMAT, parse, read
from gradgauge.results.rows import RELEASE, Results

# So that a file without them is written back as it was.
_LEFT_OUT_IF_NONE = ("environment", "sway", "tf32", "use", "product_share")


def dumps(results: Results, indent: int | None = 1) -> str:
    document = {"format": FORMAT, **_plain(results)}
    for rows in ("cells", "timings", "measurements"):
        for row in document[rows]:
            if RELEASE in row["params"]:
                row["environment"] = row["environment"] or document["environment"]
            for key in _LEFT_OUT_IF_NONE:
                if key in row and row[key] is None:
                    del row[key]
    return json.dumps(document, allow_nan=False, indent=indent) + "\n"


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


def journal_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.journal")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. What was written before is intact. "
            "Free some space or choose another output folder."
        ) from error


def save_results(results: Results, path: Path) -> None:
    """Replace the file, and with it its journal."""
    with _writing(path):
        replace_file(path, dumps(results).encode(), durable=True)
        journal_of(path).unlink(missing_ok=True)


def append_results(results: Results, path: Path) -> None:
    """Add rows to an existing file through its journal, at a cost that does not depend on its size."""
    journal = journal_of(path)
    with _writing(journal), journal.open("a+b") as stream:
        stream.seek(max(0, stream.tell() - 1))
        if stream.read(1) not in (b"", b"\n"):  # a writer died in the middle of its line
            stream.seek(0)
            stream.truncate(stream.read().rfind(b"\n") + 1)
        stream.write(dumps(results, indent=None).encode())
        stream.flush()
        os.fsync(stream.fileno())


def load_results(path: str | os.PathLike[str]) -> Results:
    """Read a results file, or the one in an output folder."""
    file = Path(path).expanduser()
    if os.path.isdir(file):
        file /= FILE_NAME
    journal = journal_of(file)
    # The journal is read first: if a run folds it into the file meanwhile, its rows are only seen twice.
    lines = io.BytesIO(read(journal, missing_ok=True))
    results = parse(read(file), str(file))
    whole = (line for line in lines if line.endswith(b"\n"))
    added = [parse(line, f"Line {number} of {journal}") for number, line in enumerate(whole, start=1)]
    if not added:
        return results
    empty = Results(results.environment)
    parts = map(empty.merged, added)
    return results.with_rows(row for part in parts for row in part.rows)
