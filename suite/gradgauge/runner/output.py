"""A run's output folder, which several runs may share."""

import hashlib
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from gradgauge.base.util.own_files import free_stem
from gradgauge.errors import UsageError
from gradgauge.results import Results, load_results, save_results
from gradgauge.results.store import FILE_NAME, append_results, journal_of
from gradgauge.runner.locks import locked

# Up to here, about 80 cells, a rewrite is cheap, and keeps the file itself whole even if the run is killed.
_REWRITTEN_BYTES = 256 << 10


def _may_log_to(path: Path) -> bool:
    """Each entry of a worker's log starts with this rule."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        return file.read(5) in (b"", b"==== ")


class OutputFolder:
    """Add rows inside `with folder:`. However the block ends, `results.json` then holds them all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser()
        self.file = self.folder / FILE_NAME
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            stem = free_stem("compiler", lambda stem: _may_log_to(self.folder / f"{stem}.log"))
            self.log = self.folder / f"{stem}.log"
            self.log.touch()
        except OSError as error:
            raise UsageError(
                f"Cannot write to {folder}: {error.strerror}. Choose another output folder."
            ) from None
        with self.lock:  # a lock that cannot be opened must be refused before any cell runs
            pass
        self.stored()  # so must a file that we cannot read, which is never overwritten

    def __enter__(self) -> "OutputFolder":
        return self

    def __exit__(self, *_: object) -> None:
        with self.lock:
            if journal_of(self.file).exists() and (stored := self.stored()):
                save_results(stored, self.file)

    @property
    def lock(self) -> AbstractContextManager[None]:
        return locked(self.folder / ".lock")

    def stored(self) -> Results | None:
        return load_results(self.file) if self.file.exists() else None

    def add(self, found: Results) -> None:
        """Store rows durably. Each replaces an earlier one with the same key."""
        with self.lock:
            if not self.file.exists():
                save_results(found, self.file)
            elif self.file.stat().st_size < _REWRITTEN_BYTES:
                save_results(load_results(self.file).merged(found), self.file)
            else:
                append_results(found, self.file)

    def claim(self, work: str) -> AbstractContextManager[None]:
        """A lock that keeps two processes from doing the same work for this folder."""
        return locked(self.folder / ".claims" / hashlib.sha256(work.encode()).hexdigest()[:16])

    def arrange_like(self, run: Results) -> None:
        """Cells are stored as they finish. Put this run's into its own order, after the others."""
        rank = {cell.key: index for index, cell in enumerate(run.cells)}
        with self.lock:
            if len(rank) > 1 and (stored := self.stored()):
                cells = sorted(stored.cells, key=lambda cell: rank.get(cell.key, -1))
                save_results(replace(stored, cells=tuple(cells)), self.file)
