"""Tables of ATen ops, written by name: a release of torch that has lost an op only loses that entry."""

from collections.abc import Mapping
from functools import cache, reduce
from typing import Any

import torch


@cache
def aten_op(name: str) -> Any:
    """All overloads for `add`, and one for `add.Tensor`. None if this release has no such op."""
    try:
        return reduce(getattr, name.split("."), torch.ops.aten)
    except AttributeError:
        return None


def aten_ops(*names: str) -> frozenset[Any]:
    return frozenset(op for op in map(aten_op, names) if op is not None)


def by_op(table: Mapping[str, Any]) -> dict[Any, Any]:
    """A string among the values names an op too."""
    entries = ((aten_op(name), aten_op(x) if isinstance(x, str) else x) for name, x in table.items())
    return {op: value for op, value in entries if op is not None and value is not None}
