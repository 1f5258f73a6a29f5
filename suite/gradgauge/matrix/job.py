"""One job of a sweep. A launcher may pickle it, and run it on another machine."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from omegaconf import DictConfig

from gradgauge.errors import UsageError
from gradgauge.matrix.plan import plan
from gradgauge.matrix.releases import Tolerant, under
from gradgauge.matrix.settings import Settings
from gradgauge.report import terminal
from gradgauge.results import Results
from gradgauge.runner.catalog import Catalog
from gradgauge.runner.isolation import Isolation, share_cores
from gradgauge.runner.output import OutputFolder
from gradgauge.runner.releases import Environment, Release
from gradgauge.runner.schedule import Listener, Schedule
from gradgauge.runner.specs import Pairing

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class JobReport:
    """A job's rows are in the output folder, so this is all that it sends back."""

    new_cells: int
    refusal: str | None = None


class _Saver(Listener):
    def __init__(self, output: OutputFolder) -> None:
        self._output = output
        self.new_cells = 0

    def advanced(self, title: str, found: Results | None) -> None:
        if found:
            self._output.add(found)
            self.new_cells += len(found.cells)

    def failed(self, sentence: str) -> None:
        terminal.console(stderr=True).print(terminal.text(f"Not measured: {sentence}", "yellow"))


@dataclass(frozen=True)
class Job:
    """Hydra's task function.

    Attributes:
        folder: The sweep's output folder.
        workers: Cells at once, where the settings leave that open.
        visible_gpus: The sweep's own `CUDA_VISIBLE_DEVICES`, or None if it has none.
        restores_gpus: Whether the launcher replaces that variable without being asked to.
        environments: For each release of torch in the sweep. They are built before any job starts.
    """

    catalog: Catalog
    folder: Path
    workers: int | None
    visible_gpus: str | None = None
    restores_gpus: bool = False
    environments: Mapping[Release, Environment] = field(default_factory=dict)

    def __call__(self, config: DictConfig) -> JobReport:
        if self.restores_gpus:
            os.environ.pop(VISIBLE_GPUS, None)
            os.environ.update({} if self.visible_gpus is None else {VISIBLE_GPUS: self.visible_gpus})
        settings = Settings.of(config)
        pairings = plan(settings, self.catalog)
        if not settings.releases:
            return self._run(settings, pairings)
        reports = []
        for environment in dict.fromkeys(self.environments[release] for release in settings.releases):
            try:
                reports.append(
                    environment.call(partial(self._run, settings, under(environment.release, pairings)))
                )
            except UsageError as error:
                reports.append(JobReport(0, str(error)))
        refusal = next((report.refusal for report in reports if report.refusal), None)
        return JobReport(sum(report.new_cells for report in reports), refusal)

    def _run(self, settings: Settings, pairings: Sequence[Pairing]) -> JobReport:
        output = OutputFolder(self.folder)
        workers, threads = share_cores(settings.workers or self.workers, settings.threads)
        isolation = Isolation(settings.timeout, threads, output.log, self.catalog.import_path)
        executor = Tolerant(isolation) if settings.releases else isolation
        saver = _Saver(output)
        # Jobs outlive a sweep that is killed, so the same job from an earlier start may still be at work.
        with output.claim(json.dumps(asdict(settings), sort_keys=True, default=str)):
            earlier = None if settings.resume is False else output.stored()
            try:
                Schedule(executor, workers, settings.timing_seconds, saver, earlier).run(pairings)
            except UsageError as error:  # raised, it would end the other jobs too
                return JobReport(saver.new_cells, str(error))
        return JobReport(saver.new_cells)
