"""A Hydra sweep: the jobs that it asks for, checked before any starts, and their launch."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig

from gradgauge.base.util import names
from gradgauge.errors import UsageError
from gradgauge.matrix.composition import composer, settings_of
from gradgauge.matrix.job import VISIBLE_GPUS, Job, JobReport
from gradgauge.matrix.overrides import for_hydra, quoted
from gradgauge.matrix.plan import plan
from gradgauge.matrix.releases import under
from gradgauge.matrix.settings import Settings
from gradgauge.results import Cell, Results, Row
from gradgauge.runner.catalog import Catalog
from gradgauge.runner.isolation import share_cores
from gradgauge.runner.output import OutputFolder
from gradgauge.runner.releases import Environment, Release, parse_releases, provide
from gradgauge.runner.specs import Pairing

_ONE_VALUE_ONLY = ("output", "expected", "record")
_Report = TypeVar("_Report")


@dataclass(frozen=True)
class Sweep:
    """Every job's settings and pairings, with the overrides from which Hydra makes the same jobs."""

    catalog: Catalog
    overrides: tuple[str, ...]
    config: DictConfig
    jobs: tuple[tuple[Settings, Sequence[Pairing]], ...]
    environments: Mapping[Release, Environment] = field(default_factory=dict)

    @classmethod
    def of(cls, typed: Sequence[str], catalog: Catalog) -> "Sweep":
        overrides = for_hydra(typed, catalog, is_sweep=True)
        with composer(catalog) as hydra:
            config = hydra.config(overrides, RunMode.MULTIRUN)
            # An experiment's own axes are spelled as on the command line, which has the last word.
            params = config.hydra.sweeper.get("params") or {}
            if isinstance(params.get("torch"), float):
                parse_releases(params["torch"])  # as text, the number would no longer explain itself
            axes = [f"{key}={value}" for key, value in params.items()]
            by_key = {_key(each): each for each in (*for_hydra(axes, catalog, is_sweep=True), *overrides)}
            overrides = [_spread(each, catalog, config) for each in by_key.values()]
            jobs = []
            for chosen in itertools.product(*map(_choices, overrides)):
                job = hydra.config(chosen)
                if job.hydra.sweeper.get("params") != config.hydra.sweeper.get("params"):
                    raise UsageError("An experiment that sweeps cannot be swept. Run it by itself.")
                jobs.append(settings_of(job))
        if not jobs:
            raise UsageError("This sweep has no jobs. Give each key at least one value.")
        for key in _ONE_VALUE_ONLY:
            if len({getattr(job, key) for job in jobs}) > 1:
                raise UsageError(f"A sweep has one {key}. Give it a single value that names no other key.")
        return cls(catalog, tuple(overrides), config, tuple((job, plan(job, catalog)) for job in jobs))

    @property
    def releases(self) -> list[Release]:
        return list(dict.fromkeys(release for settings, _ in self.jobs for release in settings.releases))

    def with_environments(self) -> "Sweep":
        """Ready to launch: its releases of torch are built, and its pairings name their versions."""
        environments = provide(self.releases) if self.releases else {}
        ready = replace(self, environments=environments)
        return replace(ready, jobs=tuple((job, ready._named(job, pairings)) for job, pairings in self.jobs))

    def _named(self, settings: Settings, pairings: Sequence[Pairing]) -> Sequence[Pairing]:
        releases = [self.environments[x].release for x in settings.releases if x in self.environments]
        return [each for release in releases for each in under(release, pairings)] or pairings

    @property
    def settings(self) -> Settings:
        """Good for the keys that cannot be swept."""
        return self.jobs[0][0]

    @property
    def launcher(self) -> str:
        return str(self.config.hydra.runtime.choices["hydra/launcher"])

    def launch(self, output: OutputFolder) -> list[JobReport]:
        # submitit's local executor shows a job `gpus_per_node` GPUs, and so by default none.
        hides_gpus = self.launcher == "submitit_local" and self.config.hydra.launcher.gpus_per_node is None
        workers = 1 if self.launcher in ("joblib", "submitit_local") and len(self.jobs) > 1 else None
        gpus = os.environ.get(VISIBLE_GPUS)
        job = Job(self.catalog, output.folder.resolve(), workers, gpus, hides_gpus, self.environments)
        return self.multirun(job, output)

    def multirun(self, task: Callable[[DictConfig], _Report], output: OutputFolder) -> list[_Report]:
        """Have the launcher call `task` with each job's config."""
        logs = output.folder.resolve() / "hydra"
        added = [f"hydra.sweep.dir={quoted(str(logs))}", "hydra.sweeper.params=null"]
        # Left alone, these launchers start a job for each core or all jobs at once, each with a torch.
        crowd, _ = share_cores()
        if self.launcher == "joblib" and self.config.hydra.launcher.n_jobs == -1:
            added.append(f"hydra.launcher.n_jobs={crowd}")
        if self.launcher == "submitit_local" and self.config.hydra.sweeper.max_batch_size is None:
            added.append(f"hydra.sweeper.max_batch_size={crowd}")
        with composer(self.catalog) as hydra:
            return hydra.multirun([*self.overrides, *added], task)

    @cached_property
    def _on_gpu(self) -> list[Sequence[Pairing]]:
        """A job on a node with a GPU adds cells that this process, perhaps on a login node, did not plan."""
        return [self._named(job, plan(replace(job, device="cuda"), self.catalog)) for job, _ in self.jobs]

    def select(self, stored: Results) -> tuple[Results, int]:
        """This sweep's rows, in its order, and how many of its cells are still missing."""
        devices = sorted({cell.params.get("device", "") for cell in (*stored.cells, *stored.measurements)})
        held = {cell.key: cell for cell in stored.cells}
        cells: dict[tuple[str, str, str, str], Cell] = {}
        pairs, missing = set(), set()
        for job, (settings, pairings) in enumerate(self.jobs):
            asked = settings.device.strip().lower().removesuffix(":0")
            more = self._on_gpu[job] if asked == "auto" and "cuda" in devices else ()
            for number, pairing in enumerate([*pairings, *more]):
                own = [Row(**pairing.identity(each)).pair for each in devices if asked in ("auto", each)]
                pairs.update(own)
                for probe in pairing.probes:
                    found = {key: held[key] for pair in own if (key := (*pair, probe)) in held}
                    cells |= found
                    if not found and number < len(pairings):
                        missing.add((*Row(**pairing.identity(asked)).pair, probe))
        chosen = replace(
            stored,
            cells=tuple(cells.values()),
            timings=tuple(row for row in stored.timings if row.pair in pairs),
            measurements=tuple(row for row in stored.measurements if row.pair in pairs),
        )
        return chosen, len(missing)


def asks_for_sweep(typed: Sequence[str], catalog: Catalog) -> bool:
    """Whether an experiment or an override sets Hydra's multirun mode."""
    overrides = for_hydra(typed, catalog, is_sweep=True)
    deciding = [each for each in overrides if _key(each) in ("experiment", "hydra.mode")]
    if not deciding:
        return False
    with composer(catalog) as hydra:
        return hydra.config(deciding, RunMode.MULTIRUN).hydra.mode is RunMode.MULTIRUN


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _spread(override: str, catalog: Catalog, config: DictConfig) -> str:
    """`all` becomes a job for each, so that a launcher has something to share out."""
    key, _, value = override.partition("=")
    if not names.find("all", [value]):
        return override
    if key == "backends":
        return f"{key}={','.join(catalog.files('backend'))}"
    if key == "scenarios" and config.variants is None:
        return f"{key}={','.join(config.inline_scenarios or catalog.files('scenario'))}"
    return override


def _choices(override: str) -> list[str]:
    parsed = OverridesParser.create().parse_overrides([override])[0]
    if not parsed.is_sweep_override():
        return [override]
    if not parsed.is_discrete_sweep() or override.partition("=")[2].startswith("glob("):
        raise UsageError(f"{override!r} lists no values. Write them as a,b or range(0,5), or write all.")
    return [f"{parsed.get_key_element()}={value}" for value in parsed.sweep_string_iterator()]
