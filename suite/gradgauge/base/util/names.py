"""Names as people type them: any letter case, hyphens or underscores."""

from collections.abc import Iterable
from difflib import get_close_matches

from gradgauge.errors import UsageError


def _plain(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def find(name: str, known: Iterable[str]) -> str | None:
    """The known spelling of `name`, if it has one."""
    return next((candidate for candidate in known if _plain(candidate) == _plain(name)), None)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A question that offers the nearest name, or nothing."""
    spellings = {_plain(candidate): candidate for candidate in known}
    near = get_close_matches(_plain(name), spellings, n=1)
    return f" Did you mean {spellings[near[0]]!r}?" if near else ""


def resolve(kind: str, name: str, known: Iterable[str]) -> str:
    """The known spelling of `name`, or an error that suggests the nearest."""
    choices = list(known)
    if (found := find(name, choices)) is not None:
        return found
    raise UsageError(
        f"Unknown {kind} {name!r}.{suggestion(name, choices)} Choose from: {', '.join(choices) or 'none'}."
    )
