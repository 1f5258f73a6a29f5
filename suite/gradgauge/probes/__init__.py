"""Probes: calls that are put identically to eager and to a backend.

A probe is a file in this folder that defines `series(context)`. The first line of its docstring describes it.
"""

import ast
from importlib import import_module
from pathlib import Path
from typing import Any

# What a call that names no probe runs. Released programs rely on this list.
DEFAULT_PROBES = ("first_order", "second_order", "vmap_grad", "switch", "reshape", "reload")
AUTOCAST_DTYPES = ("bfloat16", "float16")
# These judge no compiler.
EAGER_PROBES = ("consistency", "gradcheck")


def _discovered() -> dict[str, str]:
    """The files are parsed and not imported, so that listing them does not wait for torch."""
    trees = {file.stem: ast.parse(file.read_bytes()) for file in sorted(Path(__file__).parent.glob("*.py"))}
    return {
        name: (ast.get_docstring(trees[name]) or "").partition("\n")[0]
        for name in (*DEFAULT_PROBES, *trees)
        if any(getattr(node, "name", None) == "series" for node in trees[name].body)
    }


PROBES = _discovered()


def load_probe(name: str) -> Any:
    """The probe's `series` function."""
    return import_module(f"{__name__}.{name}").series
