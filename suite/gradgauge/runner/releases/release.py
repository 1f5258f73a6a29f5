"""Releases of torch, as people type them."""

import re
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from gradgauge.errors import UsageError

OLDEST = (2, 8)
_FORM = "Write it as 2.16, for the newest 2.16.x, or as 2.16.0."


@dataclass(frozen=True)
class Release:
    """Either one version, or with only two numbers, the newest of a series."""

    version: Version

    @property
    def is_series(self) -> bool:
        return str(self.version) == f"{self.version.major}.{self.version.minor}"

    @property
    def specifier(self) -> SpecifierSet:
        return SpecifierSet(f"=={self.version}{'.*' * self.is_series}")

    def admits(self, version: str) -> bool:
        return self.specifier.contains(version, prereleases=True)

    def __str__(self) -> str:
        return str(self.version)


def parse_releases(typed: object) -> tuple[Release, ...]:
    """From text with commas, a number or a list of either. Each comes once, and the oldest first."""
    found: set[Release] = set()
    for part in typed if isinstance(typed, list | tuple) else [typed]:
        for word in re.findall(r"[^\s,]+", str(part)):
            found.add(_release(word, is_number=isinstance(part, float)))
    if not found:
        raise UsageError(f"No release of torch is named. {_FORM}")
    return tuple(sorted(found, key=lambda release: (release.version, release.is_series)))


def _release(word: str, *, is_number: bool) -> Release:
    try:
        version = Version(re.sub(r"\.[x*]$", "", word))
    except InvalidVersion:
        version = None
    if version is None or len(version.release) < 2:
        raise UsageError(f"{word!r} is no release of torch. {_FORM}")
    if version.release < OLDEST:
        cut_short = is_number and version.major == OLDEST[0] and version.minor < 5
        remedy = f"YAML reads {word}0 as {word}, so put it in quotes." if cut_short else "Name a later one."
        raise UsageError(f"gradgauge needs torch {OLDEST[0]}.{OLDEST[1]} or later, not {word}. {remedy}")
    return Release(version)
