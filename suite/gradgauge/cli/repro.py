"""`gradgauge repro`."""

import argparse
from pathlib import Path

from gradgauge.catalog import Catalog
from gradgauge.catalog.sources import FileSource, ScenarioSource, resolve_source
from gradgauge.cli import arguments as shared
from gradgauge.errors import UsageError
from gradgauge.probes import PROBES
from gradgauge.report import terminal
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.specs import DEFAULT_TIMEOUT, DEFAULT_WARMUP, DTYPES, BackendSpec, CaseSpec
from gradgauge.util import names

_DEFAULT_BUDGET = 300.0


def _whole_number(least: int, typed: str) -> int:
    if not (typed.isascii() and typed.isdigit() and int(typed) >= least):
        raise argparse.ArgumentTypeError(f"{typed!r} is no whole number of at least {least}")
    return int(typed)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shared.add_case_file(parser)
    add("--backend", required=True, metavar="A", help="the cell's backend")
    add("--probe", required=True, metavar="P", help="the cell's probe")
    add("--output", required=True, type=Path, metavar="SCRIPT.py", help="where to write the script")
    shared.add_pairs(parser, "--option", "for the backend")
    shared.add_pairs(parser, "--set", "for a scenario")
    add("--size", metavar="NAME", help="of a scenario; default: small")
    add("--dtype", metavar="T", help=f"{', '.join(DTYPES)}; default: the case's own")
    shared.add_device(parser)
    add("--seed", type=lambda typed: _whole_number(0, typed), default=0, metavar="N", help="default: 0")
    add("--warmup", type=lambda typed: _whole_number(1, typed), metavar="N", help="calls before a switch")
    shared.add_seconds(parser, "--budget", _DEFAULT_BUDGET, "for shrinking")
    shared.add_seconds(parser, "--timeout", DEFAULT_TIMEOUT, "for the cell")
    add(
        "--allow-faults",
        action="store_true",
        help="write a faulty cell's calls unshrunk too; the script exits 1 only on a difference that is new",
    )
    shared.add_config_dir(parser)


def _case(arguments: argparse.Namespace, catalog: Catalog) -> CaseSpec:
    source, warmup = resolve_source(arguments.file, catalog), None
    if isinstance(source, ScenarioSource):
        scenario, variant = catalog.scenario(source.name), arguments.file.partition(":")[2]
        chosen = names.resolve("variant", variant, scenario.variants) if variant else None
        source = ScenarioSource.of(scenario, arguments.size or "small", chosen, dict(arguments.set))
        warmup = scenario.warmup
    elif arguments.size or arguments.set:
        raise UsageError("--size and --set are for scenarios. A case file sets its own sizes.")
    dtype = names.resolve("dtype", arguments.dtype, DTYPES) if arguments.dtype else None
    return CaseSpec(
        source, arguments.device, dtype, arguments.seed, arguments.warmup or warmup or DEFAULT_WARMUP
    )


def _prepare(output: Path, case: CaseSpec) -> None:
    """Refuse now, and not after minutes of shrinking."""
    if output.is_dir():
        raise UsageError(f"{output} is a folder. Give a file name, such as {output / 'repro.py'}.")
    if isinstance(case.source, FileSource) and output.exists() and output.samefile(case.source.path):
        raise UsageError(f"{output} is the case file itself. Give --output another name.")
    output.parent.mkdir(parents=True, exist_ok=True)


def _cannot_write(output: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot write {output}: {error.strerror}. Choose another place for it.")


def main(arguments: argparse.Namespace) -> int:
    catalog, output = shared.catalog_of(arguments), arguments.output.expanduser()
    case = _case(arguments, catalog)
    backend = BackendSpec.named(arguments.backend, dict(arguments.option), catalog)
    probe = names.resolve("probe", arguments.probe, PROBES)
    try:
        _prepare(output, case)
    except OSError as error:
        raise _cannot_write(output, error) from None
    isolation = Isolation(arguments.timeout, import_path=catalog.import_path)
    isolation.warm_up(1)  # the server imports torch while this process does

    from gradgauge.repro.reproduce import NotReproduced, ReproRequest, reproduce

    screen, aside = terminal.console(), terminal.console(stderr=True)
    try:
        with aside.status("starting") as status:
            limits = arguments.budget, arguments.allow_faults
            made = reproduce(ReproRequest(case, backend, probe, isolation, *limits, status.update))
    except NotReproduced as reason:
        aside.print(terminal.text(f"gradgauge: No script was written: {reason}."), soft_wrap=True)
        return 1
    try:
        output.write_text(made.text, encoding="utf-8")
    except OSError as error:
        raise _cannot_write(output, error) from None
    for title, fact in made.facts.items():
        screen.print(terminal.text(f"{title}: {fact}"))
    terminal.say(screen, "In a fresh process it prints", made.printed.splitlines()[-20:])
    screen.print()
    screen.print(terminal.text(f"Script: {output}"), soft_wrap=True)
    return 0
