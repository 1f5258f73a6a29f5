"""`gradgauge hunt`."""

import argparse
from pathlib import Path

from gradgauge.catalog import resolve_probes
from gradgauge.cli import arguments as shared
from gradgauge.cli.session import finish
from gradgauge.errors import UsageError
from gradgauge.report import terminal
from gradgauge.results import Verdict
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.output import OutputFolder
from gradgauge.runner.specs import BackendSpec

_DEFAULT_SECONDS = 600.0
_DEFAULT_TIMEOUT = 120.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", required=True, metavar="A", help="the backend to hunt in; eager is held against itself")
    add("--output", required=True, type=Path, metavar="DIR", help="for the cases; a hunt resumes there")
    shared.add_seconds(parser, "--seconds", _DEFAULT_SECONDS, "for the hunt")
    add("--programs", type=shared.at_least(1), metavar="N", help="stop after so many")
    add("--seed", type=shared.at_least(0), default=0, metavar="N", help="default: 0")
    add("--probe", action="append", metavar="P,Q", help="default: those that a plain model passes")
    shared.add_seconds(parser, "--timeout", _DEFAULT_TIMEOUT, "for each program")
    shared.add_config_dir(parser)


def main(arguments: argparse.Namespace) -> int:
    catalog, probes = shared.catalog_of(arguments), resolve_probes(arguments.probe or ())
    backend, output = BackendSpec.named(arguments.backend, catalog=catalog), OutputFolder(arguments.output)
    isolation = Isolation(arguments.timeout, log=output.log, import_path=catalog.import_path)
    isolation.warm_up(1)  # the server imports torch while this process does

    from gradgauge.hunting.hunt import Hunt

    screen = terminal.console()
    hunt = Hunt(
        backend, arguments.seed, output, isolation, lambda x: screen.print(terminal.text(x), soft_wrap=True)
    )
    hunt.run(arguments.seconds, arguments.programs, probes)
    faults = hunt.faults()
    terminal.say(
        screen,
        "Distinct faults",
        (f"{cell.scenario}, {cell.probe}: {cell.verdict}" for cell in faults),
        "red",
    )
    finish(screen, output, output.log)
    if not (faults or hunt.verdicts[Verdict.OK]):
        raise UsageError(
            "No program could be judged. Give more --seconds, or try the backend with `gradgauge check`."
        )
    return int(bool(faults))
