"""`gradgauge run`."""

import argparse
import time
from collections.abc import Collection
from dataclasses import replace
from functools import reduce
from pathlib import Path

from rich.console import Console

from gradgauge.cli import arguments as shared
from gradgauge.cli.session import Limits, Runner, environments_for, finish
from gradgauge.errors import UsageError, summarise
from gradgauge.matrix import expected
from gradgauge.matrix.composition import compose_settings
from gradgauge.matrix.overrides import for_hydra
from gradgauge.matrix.plan import plan
from gradgauge.matrix.progress import sweep_progress
from gradgauge.matrix.releases import refuse_if_nothing_ran, unusable_cases
from gradgauge.matrix.settings import Settings
from gradgauge.matrix.sweep import Sweep, asks_for_sweep
from gradgauge.report import overview, terminal
from gradgauge.report.releases import show_changes
from gradgauge.results import Results
from gradgauge.runner.catalog import Catalog
from gradgauge.runner.output import OutputFolder
from gradgauge.runner.releases import Release


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="Hydra overrides: scenario, backend, probe, variant, size, dtype, seed, device, torch, "
        "experiment, output, hydra/launcher, ...",
    )
    purpose = "a job for each combination of values; run again with the same output, it does what is missing"
    parser.add_argument("--multirun", "-m", action="store_true", help=purpose)
    shared.add_config_dir(parser)


def _check_record(settings: Settings, releases: Collection[Release]) -> None:
    if settings.expected and settings.record and len(releases) > 1:
        raise UsageError(f"{settings.expected} can hold the verdicts of one release. Record each by itself.")
    if settings.expected and not (settings.record or settings.expected.is_file()):
        raise UsageError(f"{settings.expected} does not exist. Add record=true to write it.")


def _open_output(settings: Settings) -> OutputFolder:
    return OutputFolder(settings.output or Path("outputs") / time.strftime("%Y-%m-%d-%H%M%S"))


def _departs(results: Results, settings: Settings, screen: Console) -> bool:
    """Hold cells from one torch version and device to their record."""
    record = settings.expected or expected.built_in_record(results.environment)
    if settings.record:
        expected.record(results, record)
    found = expected.departures(results, record)
    where = f"torch {results.environment.get('torch')} on {results.environment.get('device')}"
    which_record = f" for {where}" * any(cell.release for cell in results.cells)
    terminal.say(screen, f"Departures from the record{which_record}", found.changes, "red")
    if found.unrecorded:
        which = f"{found.unrecorded} of these cells have" if record.exists() else "There is"
        terminal.say(
            screen,
            "Expected verdicts",
            [f"{which} no record for {where}, so only a silent fault or one of eager's fails."],
        )
    elif not found.changes:
        terminal.say(screen, "Expected verdicts", [f"Every verdict is as recorded for {where}."])
    return bool(found.changes)


def _summarise(results: Results, settings: Settings, screen: Console) -> int:
    parts: dict[Path, Results] = {}  # a sweep may span devices, and a resumed one torch versions
    for cell in results.cells:
        environment = results.environment_of(cell)
        record = expected.built_in_record(environment)
        part = parts.get(record, Results(environment))
        parts[record] = replace(part, cells=(*part.cells, cell))
    overview.show(results, screen)
    departs = [_departs(part, settings, screen) for part in parts.values()]
    terminal.say(screen, "Cases that did not run", unusable := unusable_cases(results), "red")
    return int(any(departs) or bool(unusable))


def _run(typed: list[str], catalog: Catalog) -> int:
    settings = compose_settings(for_hydra(typed, catalog, is_sweep=False), catalog)
    pairings = plan(settings, catalog)  # refuses a wrong name before a folder is made
    _check_record(settings, settings.releases)
    environments = environments_for(settings.releases)
    output = _open_output(settings)
    limits = Limits(settings.timeout, settings.timing_seconds, settings.workers, settings.threads)
    runners = (Runner(each, limits, output.log, catalog.import_path) for each in environments)
    results = reduce(Results.merged, (x.run(pairings, output, resume=bool(settings.resume)) for x in runners))
    refuse_if_nothing_ran(results)
    screen = terminal.console()
    status = _summarise(results, settings, screen)
    finish(screen, output, output.log)
    show_changes(results, screen)
    return status


def _sweep(typed: list[str], catalog: Catalog) -> int:
    sweep = Sweep.of(typed, catalog)
    _check_record(sweep.settings, sweep.releases)
    sweep = sweep.with_environments()
    output = _open_output(sweep.settings)
    screen, aside = terminal.console(), terminal.console(stderr=True)
    resume = f"To do only what is missing, run it again with output={output.folder}"
    reports, trouble = [], []
    try:
        with output, sweep_progress(sweep, output, aside):
            reports = sweep.launch(output)
    except KeyboardInterrupt:
        aside.print(terminal.text(f"Interrupted. {resume}"), soft_wrap=True)
        raise
    except UsageError:
        raise
    except Exception as error:  # each launcher has its own errors for a job that was killed or refused
        trouble.append(
            f"The launcher lost a job ({summarise(error)}). See its logs in {output.folder}/hydra."
        )
    results, missing = sweep.select(output.stored() or Results({}))
    status = _summarise(results, sweep.settings, screen) if results.environment else 0
    refusals = list(dict.fromkeys(report.refusal for report in reports if report.refusal))
    if missing:
        trouble.append(f"Cells still missing: {missing}. {resume}")
    elif reports:
        new = sum(report.new_cells for report in reports)
        done = f"{len(reports)} jobs, {len(results.cells)} cells: {new} run now"
        terminal.say(screen, "Sweep", [f"{done}, {max(0, len(results.cells) - new)} kept from before."])
    terminal.say(aside, "The sweep is incomplete", [*refusals, *trouble], "red")
    if results.environment:
        finish(screen, output, output.log)
        show_changes(results, screen)
        refuse_if_nothing_ran(results)
    return 2 if refusals else 1 if trouble else status


def main(arguments: argparse.Namespace) -> int:
    catalog = shared.catalog_of(arguments)
    is_sweep = arguments.multirun or asks_for_sweep(arguments.overrides, catalog)
    return (_sweep if is_sweep else _run)(arguments.overrides, catalog)
