"""What `run`, `check` and `rerun` share: running pairings with a progress bar, into an output folder."""

import atexit
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from gradgauge.cli.places import note_start
from gradgauge.errors import UsageError
from gradgauge.matrix.releases import Tolerant, under
from gradgauge.report import terminal
from gradgauge.report.labels import counted
from gradgauge.report.runs import Run
from gradgauge.results import Results
from gradgauge.results.rows import BASELINE, NAN
from gradgauge.runner.isolation import Isolation, share_cores
from gradgauge.runner.output import OutputFolder
from gradgauge.runner.releases import Environment, Release, provide
from gradgauge.runner.schedule import Listener, Schedule
from gradgauge.runner.specs import Pairing

Value = TypeVar("Value")


@dataclass(frozen=True)
class Limits:
    timeout: float
    timing_seconds: float = 1.0
    workers: int | None = None
    threads: int | None = None
    answers_early: bool = False


def _rough(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"


class _Progress(Listener):
    def __init__(self, output: OutputFolder | None) -> None:
        self._output = output
        self._screen = terminal.console(stderr=True)
        self.bar = Progress(
            BarColumn(24),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[left]}"),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=self._screen,
            transient=True,
            refresh_per_second=2,  # drawing competes with the timings for a core
            redirect_stdout=False,
            disable=not self._screen.is_terminal,
        )
        self._task = self.bar.add_task("starting", total=None, left="")

    def planned(self, steps: int) -> None:
        self.bar.update(self._task, total=steps)

    def advanced(self, title: str, found: Results | None) -> None:
        if found and self._output:
            self._output.add(found)
        task = self.bar.tasks[0]
        done, total = task.completed + 1, task.total or 0
        left = f"about {_rough((task.elapsed or 0) / done * (total - done))} left" if done < total else ""
        self.bar.update(self._task, advance=1, description=title, left=left)
        if self.bar.disable:  # a log has no bar, and a long silence there looks like a hang
            verdicts = "".join(f": {cell.verdict}" for cell in found.cells) if found else ""
            line = f"[{done:g}/{total:g}] {title}{verdicts}{f' ({left})' if left else ''}"
            self._screen.print(terminal.text(line), soft_wrap=True)

    def answered(self, so_far: Results) -> None:
        speeds = {x.pair: f", {x.speedup:.3g}x eager's speed" for x in so_far.timings}
        nans = dict.fromkeys(cell.evidence[NAN] for cell in so_far.cells if NAN in cell.evidence)
        answers = (
            f"{cell.backend}, {cell.probe}: {cell.verdict}{speeds.get(cell.pair, '')}"
            for cell in so_far.cells
            if cell.backend != BASELINE
        )
        terminal.say(self._screen, "The first answer, while the other probes run", [*nans, *answers])

    def failed(self, sentence: str) -> None:
        self._screen.print(terminal.text(f"Not measured: {sentence}", "yellow"))


@dataclass(frozen=True)
class Runner:
    """Runs pairings in one environment. Without one, they run here and an unusable case ends the run."""

    environment: Environment | None
    limits: Limits
    log: Path
    import_path: tuple[Path, ...] = ()

    @property
    def under(self) -> str:
        """For the end of a heading."""
        return f" under torch {self.environment.torch}" if self.environment else ""

    def call(self, function: Callable[[], Value]) -> Value:
        return self.environment.call(function) if self.environment else function()

    def run(
        self, pairings: Sequence[Pairing], output: OutputFolder | None, *, resume: bool = False
    ) -> Results:
        """The rows name the release in their params."""
        named = under(self.environment.release, pairings) if self.environment else pairings
        return self.run_as_they_are(named, output, resume=resume)

    def run_as_they_are(
        self, pairings: Sequence[Pairing], output: OutputFolder | None, *, resume: bool = False
    ) -> Results:
        if self.environment:
            cells = counted(sum(len(pairing.probes) for pairing in pairings), "cell")
            terminal.console(stderr=True).print(terminal.text(f"Running {cells}{self.under}."))
        return self.call(partial(self._run_here, pairings, output, resume))

    def _run_here(self, pairings: Sequence[Pairing], output: OutputFolder | None, resume: bool) -> Results:
        workers, threads = share_cores(self.limits.workers, self.limits.threads)
        isolation = Isolation(self.limits.timeout, threads, self.log, self.import_path)
        progress = _Progress(output)
        earlier = output.stored() if output and resume else None
        executor = Tolerant(isolation) if self.environment else isolation
        schedule = Schedule(
            executor, workers, self.limits.timing_seconds, progress, earlier, self.limits.answers_early
        )
        try:
            with output or nullcontext(), progress.bar:
                isolation.warm_up(min(workers, sum(len(pairing.probes) for pairing in pairings)))
                results = schedule.run(pairings)
            if output:
                output.arrange_like(results)
            return results
        except (KeyboardInterrupt, UsageError) as stop:
            screen, finished = terminal.console(stderr=True), len(schedule.results.cells)
            if finished:
                terminal.show(schedule.results, screen)
            if isinstance(stop, KeyboardInterrupt):
                kept = f"are in {output.file}" if output else "are shown above"
                screen.print(
                    terminal.text(f"Interrupted. The {finished} finished cells {kept}."), soft_wrap=True
                )
            raise


def environments_for(releases: Sequence[Release]) -> list[Environment | None]:
    """One for each version, though 2.16 and 2.16.0 may both be named. None stands for no choice."""
    return list(dict.fromkeys(provide(releases).values())) if releases else [None]


def temporary_log() -> Path:
    """Only its owner can read it, and it stays only if something was logged."""
    descriptor, name = tempfile.mkstemp(".log", "gradgauge-")
    os.close(descriptor)
    log = Path(name)
    atexit.register(lambda: log.unlink() if log.exists() and not log.stat().st_size else None)
    return log


def finish(screen: Console, output: OutputFolder | None, log: Path) -> None:
    """Draw the dashboard, and say where the files are."""
    screen.print()
    if output:
        screen.print(terminal.text(f"Results: {output.file}"), soft_wrap=True)
        note_start(output.folder)
        with output.lock:
            if stored := output.stored():
                from gradgauge.report.files import write_report

                page = write_report([Run(output.folder.name, stored)], output.folder)
                screen.print(terminal.text(f"Dashboard: {page}"), soft_wrap=True)
    if log.exists() and log.stat().st_size:
        screen.print(terminal.text(f"Compiler logs: {log}"), soft_wrap=True)
