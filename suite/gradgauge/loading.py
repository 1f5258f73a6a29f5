"""Case files."""

import importlib.machinery
import importlib.util
import re
import sys
import traceback
from pathlib import Path
from typing import Any

from gradgauge.case import Case
from gradgauge.errors import UsageError, summarise, user_line

_SHAPES = "(fn, args), (fn, args, kwargs) or a gradgauge.Case"


def as_case(made: Any, origin: str) -> Case:
    if isinstance(made, Case):
        return made
    if isinstance(made, tuple | list) and len(made) in (2, 3):
        return Case(*made)
    raise UsageError(f"{origin} returned {type(made).__name__}. Make it return {_SHAPES}.")


def _is_autograd_inside_vmap(error: BaseException) -> bool:
    files = [Path(frame.filename).name for frame in traceback.extract_tb(error.__traceback__)]
    return "vmap.py" in files and ("require grad" in str(error) or "requires_grad" in str(error))


def case_failure(origin: str, error: BaseException) -> UsageError:
    where = f" at {line}" if (line := user_line(error)) else ""
    remedy = "Mend it so that it runs in plain PyTorch."
    if isinstance(error, ModuleNotFoundError):
        remedy = f"Install the package that provides {error.name!r} beside gradgauge."
    elif _is_autograd_inside_vmap(error):
        remedy = "Inside vmap, take gradients with torch.func.grad in place of torch.autograd.grad."
    return UsageError(f"{origin} raised {summarise(error).rstrip('.')}{where}. {remedy}")


def load_case(path: Path, function: str = "case") -> Case:
    """Run a case file as a module, with its folder on the import path, and call its function."""
    # A name of our own keeps a file such as `test.py` from replacing a real module.
    name = "gradgauge_case_" + re.sub(r"\W", "_", path.stem, flags=re.ASCII)
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        shadows = path.stem in sys.stdlib_module_names or importlib.util.find_spec(
            path.stem.split(".")[0] or name
        )
        sys.path.insert(len(sys.path) if shadows else 0, str(path.parent))
    try:
        # Compiled from source each time: a .pyc can outlive an edit made within the same second.
        exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
        make = getattr(module, function, None)
        if not callable(make):
            raise UsageError(
                f"{path.name} has no function {function}(). Define one that returns {_SHAPES}, "
                f"or name another as {path.name}:NAME."
            )
        return as_case(make(), f"{function}() in {path.name}")
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise case_failure(path.name, error) from error
