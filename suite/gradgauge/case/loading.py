"""Case files."""

import importlib.machinery
import importlib.util
import io
import json
import linecache
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import Any

from gradgauge.case import Case, WatchedCall
from gradgauge.errors import UsageError, case_failure

_KEEP = "surrogateescape"
_SHAPES = "(fn, args), (fn, args, kwargs) or a gradgauge.Case"


def as_case(made: Any, origin: str) -> Case:
    if isinstance(made, Case):
        return made
    if isinstance(made, tuple | list) and len(made) in (2, 3):
        return Case(*made)
    raise UsageError(f"{origin} returned {type(made).__name__}. Make it return {_SHAPES}.")


def _compiled(path: Path) -> CodeType:
    raw = path.read_bytes()
    # Python refuses the UTF-16 that PowerShell writes. Any other bytes pass through unchanged.
    source = importlib.util.decode_source(raw.decode(json.detect_encoding(raw), _KEEP).encode(errors=_KEEP))
    linecache.cache[str(path)] = len(source), None, list(io.StringIO(source)), str(path)
    return compile(source, path, "exec", dont_inherit=True)


def load_case(path: Path, function: str = "case") -> Case:
    """Run a case file as a module, and call its function.

    It can import from its own folder, the current one and its repository's root.
    """
    # A name of our own keeps a file such as `test.py` from replacing a real module.
    name = "gradgauge_case_" + re.sub(r"\W", "_", path.stem, flags=re.ASCII)
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    root = next((folder for folder in path.parents if (folder / ".git").exists()), path.parent)
    for folder in map(str, (path.parent, Path.cwd(), root)):
        # These come before installed packages, as for a script, but never before the standard library.
        if folder not in sys.path:
            installed = (index for index, entry in enumerate(sys.path) if "-packages" in entry)
            sys.path.insert(next(installed, len(sys.path)), folder)
    try:
        # Compiled from source each time: a .pyc can outlive an edit made within the same second.
        exec(_compiled(path), vars(module))
        make = getattr(module, function, None)
        if not callable(make):
            raise UsageError(
                f"{path.name} has no function {function}(). Define one that returns {_SHAPES}, "
                f"or name another as {path.name}:NAME."
            )
        case = as_case(make(), f"{function}() in {path.name}")
        if watched := getattr(module, "WATCHED_CALLS", None):
            return replace(case, watched_calls=[WatchedCall(**fields) for fields in watched])
        return case
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise case_failure(path.name, error) from error
