"""`gradgauge check`."""

import argparse
import json
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path

from rich.console import Console

from gradgauge.base.util.machine import without_home
from gradgauge.cli import advice
from gradgauge.cli import arguments as shared
from gradgauge.cli.session import Limits, Runner, environments_for, finish, temporary_log
from gradgauge.errors import UsageError
from gradgauge.matrix.releases import is_unusable, refuse_if_nothing_ran, unusable_cases
from gradgauge.probes import DEFAULT_PROBES, PROBES
from gradgauge.report import terminal
from gradgauge.report.labels import grouped
from gradgauge.report.releases import show_changes
from gradgauge.results import Cell, Results, dumps
from gradgauge.results.rows import ACCEPTED, BASELINE
from gradgauge.runner import gate
from gradgauge.runner.accepted import AcceptedFaults
from gradgauge.runner.catalog import Catalog, resolve_all
from gradgauge.runner.catalog.sources import resolve_source
from gradgauge.runner.catalog.uses import DEFAULT_BACKENDS, USES, resolve_use
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.outcome import CellFault
from gradgauge.runner.output import OutputFolder
from gradgauge.runner.releases import parse_releases
from gradgauge.runner.specs import DEFAULT_TIMEOUT, BackendSpec, CaseSpec, Pairing, pairings_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shared.add_case_file(parser)
    add("--for", dest="use", metavar="USE", help=f"{', '.join(USES)}: run what that use relies on")
    add("--backend", action="append", metavar="A,B", help=f"default: {','.join(DEFAULT_BACKENDS)}")
    add("--probe", action="append", metavar="P,Q", help=f"default: {','.join(DEFAULT_PROBES)}")
    add("--skip", action="append", metavar="P,Q", help="probes to leave out")
    shared.add_autocast(parser)
    add(
        "--accept", type=Path, metavar="FILE", help="a YAML file of known faults, which do not fail the check"
    )
    add("--record", action="store_true", help="bring the file of --accept up to date")
    shared.add_pairs(parser, "--option", "for the named backends")
    shared.add_device(parser)
    add("--torch", metavar="2.8,2.16", help="run under each of these releases, and say what changed")
    shared.add_seconds(parser, "--timeout", DEFAULT_TIMEOUT, "for each cell")
    shared.add_seconds(parser, "--timing-seconds", Limits.timing_seconds, "more narrows a speed's interval")
    add("--no-timing", action="store_true", help="verdicts only")
    add("--json", action="store_true", help="print the results document and nothing else")
    add("--output", type=Path, metavar="DIR", help="write results.json and index.html here")
    shared.add_config_dir(parser)


def _command(arguments: argparse.Namespace, backend: BackendSpec, probe: str) -> str:
    words = ["gradgauge", "check", without_home(arguments.file), "--backend", backend.name, "--probe", probe]
    for key, value in backend.options.items():
        words += ["--option", f"{key}={json.dumps(value)}"]
    folder = arguments.config_dir and without_home(arguments.config_dir)
    timeout = arguments.timeout != DEFAULT_TIMEOUT and f"{arguments.timeout:g}"
    for flag, given in (
        ("--device", arguments.device),
        ("--autocast", arguments.autocast),
        ("--config-dir", folder),
        ("--timeout", timeout),
    ):
        words += [flag, str(given)] if given else []
    return shlex.join(words)


def pairings_of(
    arguments: argparse.Namespace, catalog: Catalog, named: tuple[str, ...] | None
) -> list[Pairing]:
    use = resolve_use(arguments.use, arguments.probe, arguments.skip, arguments.autocast)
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
    pairings = pairings_of(arguments, catalog, named)
    releases = () if arguments.torch is None else parse_releases(arguments.torch)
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
    log = output.log if output else temporary_log()
    limits = Limits(arguments.timeout, arguments.timing_seconds, answers_early=True)
    runners = [Runner(each, limits, log, catalog.import_path) for each in environments_for(releases)]
    parts = [runner.run(pairings, output) for runner in runners]
    if accepted:
        for part in parts if arguments.record else ():
            failing = [cell for cell in gate.failing_cells(part, named) if not is_unusable(cell)]
            accepted.record(_alike_in_all(parts), failing)
        parts = list(map(accepted.marked, parts))
    results = reduce(Results.merged, parts)
    if accepted and output:
        with output:
            output.add(results)

    screen = terminal.console(stderr=arguments.json)
    if arguments.json:
        print(dumps(results), end="")
    refuse_if_nothing_ran(results)
    fails = False
    for runner, part in zip(runners, parts, strict=True):
        if not arguments.json:
            controls = advice.control_pairings(part, pairings)
            general = advice.on_any_model(part, runner.run(controls, None)) if controls else []
            if runner is not runners[0]:
                screen.print()
            terminal.show(part, screen, general, of_one_case=True)
        fails |= _fails(part, named, accepted, screen, runner.under, is_shown=not arguments.json)
    if accepted:
        terminal.say(screen, "Accepted faults that are gone", accepted.gone(_alike_in_all(parts)), "green")
    finish(screen, output, log)
    if not arguments.json:
        for runner, part in zip(runners, parts, strict=True):
            recommend = partial(_recommendation, part, [each.backend for each in pairings], runner)
            if not unusable_cases(part):
                terminal.say(screen, f"Recommendation{runner.under}", runner.call(recommend))
        if others := [probe for probe in PROBES if not any(probe in each.probes for each in pairings)]:
            terminal.say(screen, "Probes that were not run", [f"{', '.join(others)}. See --for and --probe."])
    show_changes(results, screen)
    return int(fails)


def _alike_in_all(parts: Sequence[Results]) -> list[Cell]:
    """The cells on which the releases agree. Only these can show that an accepted fault is gone."""

    def finding(cell: Cell) -> object:
        return cell.verdict, [(fault.verdict, fault.call, fault.tensors) for fault in CellFault.all_of(cell)]

    groups = grouped((cell for part in parts for cell in part.cells), lambda cell: cell.key_in_any_release)
    return [first for first, *others in groups.values() if all(finding(x) == finding(first) for x in others)]


def _fails(
    results: Results,
    named: tuple[str, ...] | None,
    accepted: AcceptedFaults | None,
    screen: Console,
    under: str,
    *,
    is_shown: bool,
) -> bool:
    """Whether one release's cells fail the check. It says why, unless their table has."""
    if accepted:
        excused = (cell for cell in results.cells if ACCEPTED in cell.evidence)
        reasons = (f"{cell.backend}, {cell.probe}: {cell.evidence[ACCEPTED]}" for cell in excused)
        terminal.say(screen, f"Accepted in {accepted.path}{under}", reasons)
    unusable = unusable_cases(results)
    failures = unusable or gate.failures(results, named, accepted.unexcused if accepted else None)
    if accepted or unusable or (is_shown and not any(x.verdict.is_silent_fault for x in results.cells)):
        more = [f"And {len(failures) - 1} more, as above."] if failures[1:] else []
        terminal.say(
            screen, f"The check fails{under}", failures if accepted else [*failures[:1], *more], "red"
        )
    return bool(failures)


def _recommendation(results: Results, backends: Sequence[BackendSpec], runner: Runner) -> list[str]:
    isolation = Isolation(runner.limits.timeout, log=runner.log, import_path=runner.import_path)
    return list(advice.recommendation(results, backends, isolation))
