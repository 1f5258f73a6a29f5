"""Where the files that stored commands name lie now."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from gradgauge.base.util.files import replace_file
from gradgauge.runner.catalog import Catalog

# Beside the results and not in them, since they get published.
_START = ".gradgauge-started-in"


def note_start(output: Path) -> None:
    with suppress(OSError):
        replace_file(output / _START, os.fsencode(os.path.relpath(Path.cwd(), output.resolve())))


@dataclass
class Places:
    """`moved` gives each file that was found somewhere else than its path says from the current folder."""

    results: Path
    moved: dict[str, str] = field(default_factory=dict)
    here: Path = field(default_factory=Path.cwd)

    @contextmanager
    def from_start(self) -> Iterator[None]:
        """Work in the folder that the results were made from, if that is known and still there."""
        with suppress(OSError, ValueError):
            os.chdir(self.results.parent / os.fsdecode(self.results.with_name(_START).read_bytes()))
        try:
            yield
        finally:
            os.chdir(self.here)

    def find(self, typed: str) -> str:
        """A scenario's name, and a path that leads nowhere, come back as they are."""
        name, function = re.findall(r"(?s)^(.*?)(:[\w-]+)?\Z", typed)[0]
        path = Path(name).expanduser()
        if path.exists():
            if (self.here / path).resolve() != path.resolve():
                self.moved[name] = str(path.resolve())
        elif name not in Catalog().files("scenario") and (found := next(self._candidates(path), None)):
            self.moved[name] = str(found)
            return f"{found}{function}"
        return typed

    def _candidates(self, path: Path) -> Iterator[Path]:
        # An absolute path is of a checkout that has moved, so its end is looked for.
        ends = [Path(*path.parts[n:]) for n in range(1, len(path.parts))] if path.is_absolute() else [path]
        # The file is about to be run, and anyone can put one into a folder such as /tmp.
        folders = [self.here, *(each for each in self.results.parents if not each.stat().st_mode & 0o002)]
        return (folder / end for end in ends for folder in folders if (folder / end).exists())
