"""`gradgauge check`."""

import argparse
import atexit
import json
import os
import shlex
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from gradgauge.catalog import Catalog, resolve_all
from gradgauge.catalog.sources import resolve_source
from gradgauge.catalog.uses import DEFAULT_BACKENDS, USES, resolve_use
from gradgauge.cli import advice
from gradgauge.cli import arguments as shared
from gradgauge.cli.session import Limits, finish, run_pairings
from gradgauge.errors import UsageError
from gradgauge.probes import DEFAULT_PROBES, PROBES
from gradgauge.report import terminal
from gradgauge.results import dumps
from gradgauge.results.rows import ACCEPTED, BASELINE
from gradgauge.runner import gate
from gradgauge.runner.accepted import AcceptedFaults
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.output import OutputFolder
from gradgauge.runner.specs import DEFAULT_TIMEOUT, BackendSpec, CaseSpec, Pairing, pairings_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shared.add_case_file(parser)
    add("--for", dest="use", metavar="USE", help=f"{', '.join(USES)}: run what that use relies on")
    add("--backend", action="append", metavar="A,B", help=f"default: {','.join(DEFAULT_BACKENDS)}")
    add("--probe", action="append", metavar="P,Q", help=f"default: {','.join(DEFAULT_PROBES)}")
    add(
        "--accept", type=Path, metavar="FILE", help="a YAML file of known faults, which do not fail the check"
    )
    add("--record", action="store_true", help="bring the file of --accept up to date")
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


def _pairings(
    arguments: argparse.Namespace, catalog: Catalog, named: tuple[str, ...] | None
) -> list[Pairing]:
    use = resolve_use(arguments.use, arguments.probe)
    if named == () or not use.probes:
        raise UsageError("--backend and --probe each need at least one name. See `gradgauge list`.")
    if arguments.option and not named:
        raise UsageError("--option needs --backend, since each backend has its own options.")
    case = CaseSpec(resolve_source(arguments.file, catalog), arguments.device)
    backends = [
        BackendSpec.named(name, {} if name == BASELINE else dict(arguments.option), catalog)
        for name in named or use.backends
    ]
    return [
        replace(pairing, command=partial(_command, arguments, pairing.backend))
        for pairing in pairings_for(use, case, backends, not arguments.no_timing)
    ]


def main(arguments: argparse.Namespace) -> int:
    catalog = shared.catalog_of(arguments)
    named = resolve_all("backend", arguments.backend, catalog.files("backend")) if arguments.backend else None
    pairings = _pairings(arguments, catalog, named)
    if arguments.record and not arguments.accept:
        raise UsageError("--record needs --accept FILE, the file to write the faults into.")
    accepted = None
    if arguments.accept:
        accepted = AcceptedFaults(arguments.accept, missing_ok=arguments.record, case=arguments.file)
        pairings = [
            replace(each, past_faults=each.probes) if arguments.record else accepted.looking_past(each)
            for each in pairings
        ]
    output = OutputFolder(arguments.output) if arguments.output else None
    log = output.log if output else _temporary_log()
    limits = Limits(arguments.timeout, arguments.timing_seconds)
    run = partial(run_pairings, limits=limits, log=log, import_path=catalog.import_path)
    results = run(pairings, output=output)
    if accepted:
        if arguments.record:
            accepted.record(results.cells, gate.failing_cells(results, named))
        results = accepted.marked(results)
        if output:
            with output:
                output.add(results)

    screen = terminal.console(stderr=arguments.json)
    if arguments.json:
        print(dumps(results), end="")
    else:
        controls = advice.control_pairings(results, pairings)
        general = advice.on_any_model(results, run(controls, output=None)) if controls else []
        terminal.show(results, screen, general, of_one_case=True)
    if accepted:
        excused = (cell for cell in results.cells if ACCEPTED in cell.evidence)
        reasons = (f"{cell.backend}, {cell.probe}: {cell.evidence[ACCEPTED]}" for cell in excused)
        terminal.say(screen, f"Accepted in {accepted.path}", reasons)
        terminal.say(screen, "Accepted faults that are gone", accepted.gone(results.cells), "green")
    failures = gate.failures(results, named, accepted.unexcused if accepted else None)
    if accepted or not (arguments.json or any(cell.verdict.is_silent_fault for cell in results.cells)):
        more = [f"And {len(failures) - 1} more, as above."] if failures[1:] else []
        terminal.say(screen, "The check fails", failures if accepted else [*failures[:1], *more], "red")
    finish(screen, output, log)
    if not arguments.json:
        isolation = Isolation(arguments.timeout, log=log, import_path=catalog.import_path)
        backends = [pairing.backend for pairing in pairings]
        terminal.say(screen, "Recommendation", advice.recommendation(results, backends, isolation))
        if others := [probe for probe in PROBES if not any(probe in each.probes for each in pairings)]:
            terminal.say(screen, "Probes that were not run", [f"{', '.join(others)}. See --for and --probe."])
    return 1 if failures else 0


def _temporary_log() -> Path:
    """Only its owner can read it, and it stays only if something was logged."""
    descriptor, name = tempfile.mkstemp(".log", "gradgauge-")
    os.close(descriptor)
    log = Path(name)
    atexit.register(lambda: log.unlink() if log.exists() and not log.stat().st_size else None)
    return log
