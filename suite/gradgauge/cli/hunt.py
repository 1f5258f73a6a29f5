"""`gradgauge hunt`."""

import argparse
from collections import Counter
from functools import partial
from pathlib import Path

from gradgauge.cli import arguments as shared
from gradgauge.cli.session import finish
from gradgauge.errors import UsageError, summarise
from gradgauge.report import terminal
from gradgauge.results import Verdict
from gradgauge.runner.catalog import resolve_probes
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.output import OutputFolder
from gradgauge.runner.specs import BackendSpec

_DEFAULT_SECONDS = 600.0
_DEFAULT_TIMEOUT = 120.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", required=True, metavar="A", help="the backend to hunt in; eager is held against itself")
    add("--output", required=True, type=Path, metavar="DIR", help="for the cases; a hunt resumes there")
    shared.add_seconds(parser, "--seconds", _DEFAULT_SECONDS, "for each seed")
    add("--programs", type=shared.at_least(1), metavar="N", help="stop a seed after so many")
    add("--seed", type=shared.at_least(0), default=0, metavar="N", help="default: 0")
    add("--probe", action="append", metavar="P,Q", help="default: those that a plain model passes")
    shared.add_seconds(parser, "--timeout", _DEFAULT_TIMEOUT, "for each program")
    shared.add_config_dir(parser)
    add("overrides", nargs="*", metavar="KEY=VALUE", help="a Hydra sweep: seed=0,1,2 hydra/launcher=joblib")


def _hunt(arguments: argparse.Namespace, output: OutputFolder, seed: int) -> Counter[Verdict]:
    catalog = shared.catalog_of(arguments)
    isolation = Isolation(arguments.timeout, log=output.log, import_path=catalog.import_path)
    isolation.warm_up(1)  # the server imports torch while this process does

    from gradgauge.diagnosis.hunting.hunt import Hunt

    def tell(news: str) -> None:
        terminal.console().print(terminal.text(f"Seed {seed}: {news}"), soft_wrap=True)

    hunt = Hunt(BackendSpec.named(arguments.backend, catalog=catalog), seed, output, isolation, tell)
    hunt.run(arguments.seconds, arguments.programs, resolve_probes(arguments.probe or ()))
    return hunt.verdicts


def _sweep(arguments: argparse.Namespace, output: OutputFolder) -> Counter[Verdict]:
    from gradgauge.matrix.sweep import Sweep

    sweep = Sweep.of([f"seed={arguments.seed}", *arguments.overrides], shared.catalog_of(arguments))
    if others := [each for each in sweep.overrides if not each.lstrip("+~").startswith(("seed=", "hydra"))]:
        raise UsageError(f"A hunt sweeps only over seed. Leave out {others[0]}, or see `hunt --help`.")
    of_seed = partial(_hunt, arguments, output)
    try:
        return sum(sweep.multirun(lambda config: of_seed(config.seed), output), Counter())
    except UsageError:
        raise
    except Exception as error:  # each launcher has its own errors for a job that was killed or refused
        raise UsageError(
            f"The launcher lost a job ({summarise(error)}). The same command goes on where it stopped."
        ) from None


def main(arguments: argparse.Namespace) -> int:
    backend = BackendSpec.named(arguments.backend, catalog=shared.catalog_of(arguments))
    resolve_probes(arguments.probe or ())  # refuses a wrong name before a folder is made
    output = OutputFolder(arguments.output)
    verdicts = _sweep(arguments, output) if arguments.overrides else _hunt(arguments, output, arguments.seed)

    from gradgauge.diagnosis.hunting.hunt import faults_in

    screen, faults = terminal.console(), faults_in(output, backend)
    terminal.say(
        screen,
        "Distinct faults",
        (f"{cell.scenario}, {cell.probe}: {cell.verdict}" for cell in faults),
        "red",
    )
    finish(screen, output, output.log)
    if not (faults or verdicts[Verdict.OK]):
        raise UsageError(
            "No program could be judged. Give more --seconds, or try the backend with `gradgauge check`."
        )
    return int(bool(faults))
