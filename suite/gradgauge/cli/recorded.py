"""From stored cells back to the pairings that ran them, by way of each cell's command."""

import argparse
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from gradgauge.cli import arguments as shared
from gradgauge.cli import check, run
from gradgauge.cli.places import Places
from gradgauge.errors import UsageError
from gradgauge.matrix.composition import compose_settings
from gradgauge.matrix.overrides import for_hydra
from gradgauge.matrix.plan import plan
from gradgauge.matrix.releases import under
from gradgauge.results import Cell
from gradgauge.runner.catalog import Catalog
from gradgauge.runner.catalog.sources import resolve_source
from gradgauge.runner.specs import Pairing


@dataclass(frozen=True)
class Repeat:
    """The cells of one case and backend, and how to run them again."""

    cells: Sequence[Cell]
    pairing: Pairing
    timeout: float
    catalog: Catalog


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"Its command is not understood ({message}).")


def repeat_of(cells: Sequence[Cell], places: Places) -> Repeat:
    """For cells that share their `pair`."""
    first, probes = cells[0], tuple(cell.probe for cell in cells)
    try:
        words = shlex.split(first.command or "")
    except ValueError:
        words = []
    if words[:2] not in (["gradgauge", "check"], ["gradgauge", "run"]):
        raise UsageError("It came neither from `gradgauge check` nor from `gradgauge run`.")
    parser = _Parser(add_help=False)
    (check if words[1] == "check" else run).add_arguments(parser)
    arguments = parser.parse_intermixed_args(words[2:])
    if arguments.config_dir:
        arguments.config_dir = Path(places.find(str(arguments.config_dir)))
    catalog = shared.catalog_of(arguments)
    if words[1] == "check":
        arguments.file = places.find(arguments.file)
        try:
            resolve_source(arguments.file, catalog)
        except UsageError:
            raise UsageError(
                f"Its case {arguments.file} is not found. Run this from the folder that `check` was run from."
            ) from None
        pairings, timeout = check.pairings_of(arguments, catalog, (first.backend,)), arguments.timeout
    else:
        # The command may leave the device open, and the row does not.
        overrides = [*arguments.overrides, f"device={first.params.get('device', 'auto')}"]
        settings = compose_settings(for_hydra(overrides, catalog, is_sweep=False), catalog)
        pairings, timeout = plan(settings, catalog), settings.timeout
    pairing = next((each for each in pairings if each.backend.name == first.backend), None)
    if pairing is None:
        raise UsageError("Its command runs another backend.")
    past_faults = tuple(cell.probe for cell in cells if cell.evidence.get("judged_past_faults"))
    pairing = replace(pairing, probes=probes, timed=False, studies=(), past_faults=past_faults)
    # Earlier commands lack the time limit, but a cell that met it says what it was.
    met = (float(found[1]) for cell in cells if (found := re.match(r"The limit of ([\d.]+) s", cell.detail)))
    return Repeat(
        cells, under(first.release, [pairing])[0] if first.release else pairing, next(met, timeout), catalog
    )
