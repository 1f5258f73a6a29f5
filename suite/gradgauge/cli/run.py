"""`gradgauge run`."""

import argparse
import time
from pathlib import Path

from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from gradgauge.catalog import BUILT_IN, Catalog
from gradgauge.cli import arguments as shared
from gradgauge.cli.session import Limits, finish, run_pairings
from gradgauge.errors import UsageError
from gradgauge.matrix import expected
from gradgauge.matrix.overrides import for_hydra, quoted
from gradgauge.matrix.plan import plan
from gradgauge.matrix.settings import Settings
from gradgauge.report import terminal
from gradgauge.results import Results
from gradgauge.runner.output import Output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="Hydra overrides: scenario, backend, probe, variant, size, dtype, seed, device, experiment, output, ...",
    )
    shared.add_config_dir(parser)


def compose_settings(overrides: list[str], catalog: Catalog) -> Settings:
    folders = ",".join(quoted(f"file://{folder}") for folder in catalog.folders)
    try:
        with initialize_config_dir(str(BUILT_IN), version_base="1.3"):
            return Settings.of(compose("config", [f"hydra.searchpath=[{folders}]", *overrides]))
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError(f"Hydra refuses these overrides: {' '.join(str(error).split())}") from None


def run_settings(settings: Settings, catalog: Catalog, output: Output) -> Results:
    limits = Limits(settings.timeout, settings.timing_seconds, settings.workers, settings.threads)
    pairings = plan(settings, catalog)
    return run_pairings(
        pairings, limits, output, output.log, resume=bool(settings.resume), import_path=catalog.import_path
    )


def conclude(results: Results, settings: Settings, output: Output) -> int:
    screen = terminal.console()
    terminal.show(results, screen)
    record = settings.expected or expected.built_in_record(results.environment)
    if settings.record:
        expected.record(results, record)
    found = expected.departures(results, record)
    terminal.say(screen, "Departures from the record", found.changes, "red")
    where = f"torch {results.environment.get('torch')} on {results.environment.get('device')}"
    if found.unrecorded:
        which = f"{found.unrecorded} of these cells have" if record.exists() else "There is"
        terminal.say(
            screen, "Expected verdicts", [f"{which} no record for {where}, so only a fault of eager's fails."]
        )
    elif not found.changes:
        terminal.say(screen, "Expected verdicts", [f"Every verdict is as recorded for {where}."])
    finish(screen, output, output.log)
    return 1 if found.changes else 0


def main(arguments: argparse.Namespace) -> int:
    catalog = shared.catalog_of(arguments)
    settings = compose_settings(for_hydra(arguments.overrides, catalog, is_sweep=False), catalog)
    plan(settings, catalog)  # refuses a wrong name before a folder is made
    if settings.expected and not (settings.record or settings.expected.is_file()):
        raise UsageError(f"{settings.expected} does not exist. Add record=true to write it.")
    output = Output(settings.output or Path("outputs") / time.strftime("%Y-%m-%d-%H%M%S"))
    return conclude(run_settings(settings, catalog, output), settings, output)
