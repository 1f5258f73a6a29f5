"""Looking up a private name of torch, so that its absence hurts only the code that uses it."""

import pkgutil
from typing import Any, NoReturn

import torch

from gradgauge.errors import Unsupported

DECLARED: dict[str, Any] = {}
"""What each name that was asked for stands for."""


class _Missing(type):
    """The type of a stand-in. It is a class, so it can be subclassed, caught or given to `isinstance`."""

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(
            f"torch {torch.__version__} has no {cls.dotted_name}, which gradgauge needs here. "
            "Upgrade gradgauge, or use another release of torch."
        )

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls()


def private(name: str) -> Any:
    """What a dotted name stands for, or a stand-in that raises `Unsupported` when it is used."""
    try:
        found = pkgutil.resolve_name(name)
    except Exception:  # a module of torch that has lost a name may fail to import in any way
        found = _Missing(name.rpartition(".")[2], (Exception,), {"dotted_name": name})
    DECLARED[name] = found
    return found


def is_present(thing: Any) -> bool:
    """Whether `private` found it."""
    return not isinstance(thing, _Missing)


def missing_names() -> list[str]:
    return sorted(name for name, found in DECLARED.items() if not is_present(found))
