"""`gradgauge check`."""

import argparse
import json
import os
import shlex
import tempfile
from functools import partial
from pathlib import Path

from gradgauge.catalog import resolve_all, resolve_probes
from gradgauge.catalog.sources import resolve_source
from gradgauge.cli import arguments as shared
from gradgauge.cli.session import Limits, finish, run_pairings
from gradgauge.errors import UsageError
from gradgauge.report import terminal
from gradgauge.results import dumps
from gradgauge.results.rows import BASELINE
from gradgauge.runner import gate
from gradgauge.runner.output import OutputFolder
from gradgauge.runner.specs import DEFAULT_TIMEOUT, BackendSpec, CaseSpec, Pairing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shared.add_case_file(parser)
    add("--backend", action="append", metavar="A,B", help=f"default: {','.join(gate.DEFAULT_BACKENDS)}")
    add("--probe", action="append", metavar="P,Q", help="default: all")
    shared.add_pairs(parser, "--option", "for the named backends")
    shared.add_device(parser)
    shared.add_seconds(parser, "--timeout", DEFAULT_TIMEOUT, "for each cell")
    shared.add_seconds(parser, "--timing-seconds", Limits.timing_seconds, "more narrows a speed's interval")
    add("--no-timing", action="store_true", help="verdicts only")
    add("--json", action="store_true", help="print the results document and nothing else")
    add("--output", type=Path, metavar="DIR", help="write results.json and index.html here")
    shared.add_config_dir(parser)


def _command(arguments: argparse.Namespace, backend: BackendSpec, probe: str) -> str:
    words = ["gradgauge", "check", arguments.file, "--backend", backend.name, "--probe", probe]
    for key, value in backend.options.items():
        words += ["--option", f"{key}={json.dumps(value)}"]
    for flag, given in (("--device", arguments.device), ("--config-dir", arguments.config_dir)):
        words += [flag, str(given)] if given else []
    return shlex.join(words)


def main(arguments: argparse.Namespace) -> int:
    catalog = shared.catalog_of(arguments)
    named = resolve_all("backend", arguments.backend, catalog.files("backend")) if arguments.backend else None
    probes = resolve_probes(arguments.probe or "all")
    if named == () or not probes:
        raise UsageError("--backend and --probe each need at least one name. See `gradgauge list`.")
    if arguments.option and not named:
        raise UsageError("--option needs --backend, since each backend has its own options.")
    case = CaseSpec(resolve_source(arguments.file, catalog), arguments.device)
    backends = [
        BackendSpec.named(name, {} if name == BASELINE else dict(arguments.option), catalog)
        for name in named or gate.DEFAULT_BACKENDS
    ]
    pairings = [
        Pairing(case, backend, probes, not arguments.no_timing, command=partial(_command, arguments, backend))
        for backend in backends
    ]
    output = OutputFolder(arguments.output) if arguments.output else None
    log = output.log if output else Path(tempfile.gettempdir()) / f"gradgauge-{os.getpid()}.log"
    limits = Limits(arguments.timeout, arguments.timing_seconds)
    results = run_pairings(pairings, limits, output, log, import_path=catalog.import_path)

    failures = gate.failures(results, named)
    screen = terminal.console(stderr=arguments.json)
    if arguments.json:
        print(dumps(results), end="")
    else:
        terminal.show(results, screen)
        if failures and not any(cell.verdict.is_silent_fault for cell in results.cells):
            more = [f"And {len(failures) - 1} more, as above."] if failures[1:] else []
            terminal.say(screen, "The check fails", [failures[0], *more], "red")
    finish(screen, output, log)
    return 1 if failures else 0
