"""A run's output folder, which several runs may share."""

import hashlib
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from gradgauge.errors import UsageError
from gradgauge.results import Results, load_results, save_results
from gradgauge.results.store import FILE_NAME


class OutputFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser()
        self.file = self.folder / FILE_NAME
        self.log = self.folder / "compiler.log"
        self.lock = FileLock(self.folder / ".lock")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.log.touch()
        except OSError as error:
            raise UsageError(
                f"Cannot write to {folder}: {error.strerror}. Choose another output folder."
            ) from None
        self.stored()  # a file that we cannot read must be refused now, and never overwritten

    def stored(self) -> Results | None:
        return load_results(self.file) if self.file.exists() else None

    def add(self, found: Results) -> Results:
        """Merge rows into the file, and return all that it holds."""
        with self.lock:
            stored = self.stored()
            merged = stored.merged(found) if stored else found
            save_results(merged, self.file)
        return merged

    def claim(self, work: str) -> FileLock:
        """A lock that keeps two processes from doing the same work for this folder."""
        folder = self.folder / ".claims"
        folder.mkdir(exist_ok=True)
        return FileLock(folder / hashlib.sha256(work.encode()).hexdigest()[:16])

    def arrange_like(self, run: Results) -> None:
        """Cells are stored as they finish. Put this run's into its own order, after the others."""
        rank = {cell.key: index for index, cell in enumerate(run.cells)}
        with self.lock:
            if len(rank) > 1 and (stored := self.stored()):
                cells = sorted(stored.cells, key=lambda cell: rank.get(cell.key, -1))
                save_results(replace(stored, cells=tuple(cells)), self.file)
