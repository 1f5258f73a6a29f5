"""A sweep's progress, read from its output folder, since its jobs may run on other machines."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console

from gradgauge.errors import UsageError
from gradgauge.matrix.sweep import Sweep
from gradgauge.report import terminal
from gradgauge.results import Results
from gradgauge.runner.output import OutputFolder

_POLL_SECONDS = 5  # reading the file competes with the timings for a core


@contextmanager
def sweep_progress(sweep: Sweep, output: OutputFolder, screen: Console) -> Iterator[None]:
    def count() -> str:
        found, missing = sweep.select(output.stored() or Results({}))
        return f"{len(found.cells)} of {len(found.cells) + missing} cells done, {len(found.timings)} timings"

    start = f"Sweeping {len(sweep.jobs)} jobs with the {sweep.launcher} launcher: {count()}."
    screen.print(terminal.text(start), soft_wrap=True)
    if not screen.is_terminal:
        yield
        return
    ended = threading.Event()
    with screen.status("starting", refresh_per_second=2) as status:

        def watch() -> None:
            while not ended.wait(_POLL_SECONDS):
                with suppress(UsageError):
                    status.update(count())

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()
