"""`gradgauge list`."""

import argparse
from functools import partial

from gradgauge.cli import arguments as shared
from gradgauge.errors import UsageError
from gradgauge.probes import PROBES
from gradgauge.report import terminal
from gradgauge.runner import jobs
from gradgauge.runner.catalog import Scenario
from gradgauge.runner.catalog.uses import USES
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.specs import DEFAULT_TIMEOUT, BackendSpec
from gradgauge.runner.worker import Refused, Returned


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", default="auto", metavar="D", help="the device to ask about; default: auto"
    )
    shared.add_config_dir(parser)


def _describe(scenario: Scenario) -> str:
    groups = (("sizes", scenario.sizes), ("variants", scenario.variants))
    listed = "; ".join(f"{heading} {', '.join(members)}" for heading, members in groups if members)
    return f"{scenario.summary} ({listed})" if scenario.summary and listed else scenario.summary or listed


def main(arguments: argparse.Namespace) -> int:
    catalog = shared.catalog_of(arguments)
    backends = [BackendSpec.named(name, catalog=catalog) for name in catalog.files("backend")]
    isolation = Isolation(DEFAULT_TIMEOUT, import_path=catalog.import_path)
    outcome = isolation.run("list", partial(jobs.why_unavailable, backends, arguments.device))
    if not isinstance(outcome, Returned):
        raise UsageError(outcome.message if isinstance(outcome, Refused) else outcome.sentence)
    sections = {
        "Scenarios": {name: _describe(catalog.scenario(name)) for name in catalog.files("scenario")},
        "Probes": PROBES,
        "Uses, for check --for": {name: ", ".join(use.probes) for name, use in USES.items()},
        "Backends": {
            backend.name: f"unavailable: {reason}" if reason else ""
            for backend, reason in zip(backends, outcome.value, strict=True)
        },
        "Experiments": dict.fromkeys(catalog.files("experiment"), ""),
    }
    for heading, entries in sections.items():
        terminal.define(terminal.console(), heading, entries)
    return 0
