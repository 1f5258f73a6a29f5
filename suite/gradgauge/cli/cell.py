"""What `repro` and `explain` share: the options that name one cell, and a status line."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from gradgauge.base.util import names
from gradgauge.cli import arguments as shared
from gradgauge.errors import UsageError
from gradgauge.probes import PROBES
from gradgauge.report import terminal
from gradgauge.runner.catalog import Catalog
from gradgauge.runner.catalog.sources import ScenarioSource, resolve_source
from gradgauge.runner.catalog.uses import resolve_autocast
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.releases import parse_releases, provide
from gradgauge.runner.specs import DEFAULT_TIMEOUT, DEFAULT_WARMUP, DTYPES, BackendSpec, CaseSpec

if TYPE_CHECKING:
    from gradgauge.diagnosis.repro.request import CellRequest

_DEFAULT_BUDGET = 300.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shared.add_case_file(parser)
    add("--backend", required=True, metavar="A", help="the cell's backend")
    add("--probe", required=True, metavar="P", help="the cell's probe")
    shared.add_pairs(parser, "--option", "for the backend")
    shared.add_pairs(parser, "--set", "for a scenario")
    add("--size", metavar="NAME", help="of a scenario; default: small")
    add("--dtype", metavar="T", help=f"{', '.join(DTYPES)}; default: the case's own")
    shared.add_device(parser)
    shared.add_autocast(parser)
    add("--seed", type=shared.at_least(0), default=0, metavar="N", help="default: 0")
    add("--warmup", type=shared.at_least(1), metavar="N", help="calls before a switch")
    shared.add_seconds(parser, "--budget", _DEFAULT_BUDGET, "for shrinking")
    shared.add_seconds(parser, "--timeout", DEFAULT_TIMEOUT, "for the cell")
    add("--torch", metavar="RELEASE", help="such as 2.16; default: the running one")
    shared.add_config_dir(parser)


def under_release(work: Callable[[argparse.Namespace], int], arguments: argparse.Namespace) -> int:
    if arguments.torch is None:
        return work(arguments)
    releases = parse_releases(arguments.torch)
    if releases[1:]:
        raise UsageError("This command takes one release of torch. `gradgauge check --torch` takes several.")
    _cell(arguments)  # a wrong name is refused before a download
    environment = provide(releases)[releases[0]]
    try:
        return environment.call(partial(work, arguments))
    except UsageError as error:
        raise UsageError(f"Under torch {environment.torch}: {error}") from None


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
    case = CaseSpec(
        source, arguments.device, dtype, arguments.seed, arguments.warmup or warmup or DEFAULT_WARMUP
    )
    return replace(case, autocast=resolve_autocast(arguments.autocast or "both") or case.autocast)


@contextmanager
def _status() -> Iterator[Callable[[str], None]]:
    aside = terminal.console(stderr=True)
    with aside.status("starting") as status:
        show = status.update if aside.is_terminal else aside.print
        yield lambda doing: show(terminal.text(doing))


def _cell(arguments: argparse.Namespace) -> tuple[Catalog, CaseSpec, BackendSpec, str]:
    catalog = shared.catalog_of(arguments)
    case = _case(arguments, catalog)
    backend = BackendSpec.named(arguments.backend, dict(arguments.option), catalog)
    return catalog, case, backend, names.resolve("probe", arguments.probe, PROBES)


@contextmanager
def request_of(arguments: argparse.Namespace) -> Iterator["CellRequest"]:
    catalog, case, backend, probe = _cell(arguments)
    isolation = Isolation(arguments.timeout, import_path=catalog.import_path)
    isolation.warm_up(1)  # the server imports torch while this process does

    from gradgauge.diagnosis.repro.request import CellRequest

    path = list(sys.path)
    sys.path += map(str, catalog.import_path)  # `explain` builds the user's backend in this process too
    try:
        with _status() as tell:
            yield CellRequest(case, backend, probe, isolation, arguments.budget, tell)
    finally:
        sys.path[:] = path
