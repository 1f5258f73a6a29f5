"""Telling gradgauge's files in a folder from the user's, which are never replaced or deleted."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from gradgauge.base.util.files import replace_file
from gradgauge.errors import UsageError

LIST = ".gradgauge-files"


def free_stem(stem: str, is_free: Callable[[str], bool]) -> str:
    """This stem, or else the first of `stem-gradgauge`, `stem-gradgauge-2` and so on that is free."""
    numbered = (f"{stem}-gradgauge-{number}" for number in itertools.count(2))
    return next(filter(is_free, itertools.chain((stem, f"{stem}-gradgauge"), numbered)))


def refuse_users_file(path: Path, *marks: str) -> None:
    """For an output whose name is not ours to choose. One of gradgauge's own holds one of the `marks`."""
    if path.is_file() and (content := path.read_bytes()) and not any(x.encode() in content for x in marks):
        raise UsageError(f"{path} exists, and gradgauge did not write it. Move it, or name another file.")


def _entry(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}  {name}"


class OwnFiles:
    """The files that a folder's list names, for as long as nobody has changed them.

    `unlisted` are further files that are known to be gradgauge's.
    """

    def __init__(self, folder: Path, unlisted: Iterable[str] = ()) -> None:
        self._folder, self._list = folder, folder / LIST
        lines = self._list.read_text("utf-8", "replace").splitlines() if self._list.exists() else []
        listed = {line.partition("  ")[2] for line in lines}
        # The list is data, and must not lead out of its folder.
        inside = (name for name in (*listed, *unlisted) if not {"/", ".."} & {*Path(name).parts})
        held = {
            name: _entry(name, (folder / name).read_bytes()) for name in inside if (folder / name).is_file()
        }
        self._own = {name: entry for name, entry in held.items() if entry in lines or name not in listed}

    def stem_for(self, stem: str, *suffixes: str) -> str:
        """One under which no file of the user's has any of these suffixes."""

        def is_free(name: str) -> bool:
            return name in self._own or not (self._folder / name).exists()

        return free_stem(stem, lambda each: all(is_free(each + suffix) for suffix in suffixes))

    def replace_all(self, files: Mapping[str, bytes]) -> None:
        """Write these, and delete the earlier ones that are not among them."""
        entries = {name: _entry(name, content) for name, content in files.items()}
        self._folder.mkdir(parents=True, exist_ok=True)
        self._write_list({*self._own.values(), *entries.values()})  # true wherever the writing is cut off
        for name, content in files.items():
            (self._folder / name).parent.mkdir(exist_ok=True)
            replace_file(self._folder / name, content)
        for name in self._own.keys() - files.keys():
            (self._folder / name).unlink(missing_ok=True)
        self._own = entries
        self._write_list(entries.values())

    def _write_list(self, entries: Iterable[str]) -> None:
        replace_file(self._list, "".join(f"{entry}\n" for entry in sorted(entries)).encode())
