"""The installed packages, read from their metadata. None of them is imported."""

import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

# The engines' libraries. They decide verdicts, but are imported only once a backend compiles.
ENGINE_LIBRARIES = ("onnx", "onnxruntime", "onnxscript", "torch-tensorrt", "torch-tensorrt-rtx")


@dataclass(frozen=True)
class Package:
    """`name` is normalised as on PyPI, and `info` is the .dist-info folder."""

    name: str
    info: Path

    def _read(self, file: str) -> str:
        return PathDistribution(self.info).read_text(file) or ""

    @cached_property
    def version(self) -> str:
        in_name = self.info.stem.partition("-")[2] if self.info.suffix == ".dist-info" else ""
        return in_name or PathDistribution(self.info).version

    @cached_property
    def entries(self) -> set[str]:
        """The names that it has put into its site-packages folder."""
        listed = {line.partition(",")[0].partition("/")[0] for line in self._read("RECORD").splitlines()}
        return {self.info.name, *(listed or self._read("top_level.txt").split())} - {"..", "__pycache__"}

    @cached_property
    def modules(self) -> set[str]:
        if named := self._read("top_level.txt").split():
            return set(named)
        return {self.name.replace("-", "_"), *(entry.partition(".")[0] for entry in self.entries)}

    @property
    def is_compiled(self) -> bool:
        return any(suffix in self._read("RECORD") for suffix in (*EXTENSION_SUFFIXES, ".dylib"))

    @property
    def is_local(self) -> bool:
        """Whether it came from a folder, a file or a repository. conda notes its build folder that way."""
        return bool(self._read("direct_url.json")) and self._read("INSTALLER").strip() != "conda"

    @property
    def is_editable(self) -> bool:
        return bool(json.loads(self._read("direct_url.json") or "{}").get("dir_info", {}).get("editable"))

    @cached_property
    def _declared(self) -> list[str]:
        return PathDistribution(self.info).requires or []

    def requirements(self, extras: Collection[str] = ()) -> Iterator[Requirement]:
        for line in self._declared:
            if "extra ==" in line and not extras:  # most lines, and parsing is slow
                continue
            try:
                needed = Requirement(line)
            except InvalidRequirement:  # older installers let these through
                continue
            if not needed.marker or any(needed.marker.evaluate({"extra": each}) for each in ("", *extras)):
                needed.name = canonicalize_name(needed.name)
                yield needed


@cache
def _package(name: str, info: Path, changed: int) -> Package:
    """What it has read holds until it is installed again."""
    return Package(name, info)


def installed() -> dict[str, Package]:
    """In the order of the import path, on which the first of a name wins."""
    found: dict[str, Package] = {}
    for folder in filter(os.path.isdir, map(os.path.abspath, sys.path)):
        for info in sorted(Path(folder).glob("*-info")):
            if info.suffix in (".dist-info", ".egg-info") and info.name[0].isalnum():
                name = canonicalize_name(info.stem.partition("-")[0])
                found.setdefault(name, _package(name, info, info.lstat().st_mtime_ns))
    return found


def with_requirements(names: Iterable[str], packages: Mapping[str, Package]) -> set[str]:
    """Those of `names` that are among `packages`, and all that they need there."""
    seen: set[tuple[str, frozenset[str]]] = set()
    waiting = [(name, frozenset[str]()) for name in names]
    while waiting:
        name, extras = wanted = waiting.pop()
        if name in packages and wanted not in seen:
            seen.add(wanted)
            waiting += [(each.name, frozenset(each.extras)) for each in packages[name].requirements(extras)]
    return {name for name, _ in seen}


def in_use() -> list[Package]:
    """What this process has imported, what gradgauge and its engines need, and what those need in turn."""
    packages, modules = installed(), set(sys.modules)
    imported = [name for name, package in packages.items() if package.modules & modules]
    names = with_requirements(["gradgauge", "torch", *ENGINE_LIBRARIES, *imported], packages)
    return [packages[name] for name in sorted(names - {"gradgauge"})]
