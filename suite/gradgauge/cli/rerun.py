"""`gradgauge rerun`."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gradgauge.cli.places import Places
from gradgauge.cli.recorded import Repeat, repeat_of
from gradgauge.cli.session import Limits, Runner, finish, temporary_log
from gradgauge.errors import UsageError
from gradgauge.report import terminal
from gradgauge.report.labels import Labels, counted, grouped
from gradgauge.results import Cell, Results, Row, load_results
from gradgauge.results.rows import local_packages_of, packages_of
from gradgauge.results.store import FILE_NAME
from gradgauge.runner.output import OutputFolder
from gradgauge.runner.releases import Environment, provide_recorded
from gradgauge.runner.specs import CaseSpec

_FACTS = ("torch", "python", "gradgauge", "system", "cpu", "gpu", "device", "commit")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="RESULTS.json", help="from check or run, or the folder that holds it")
    add("--output", type=Path, metavar="DIR", help="write the new results.json and index.html here")


@dataclass
class _Batch:
    """Cells whose recorded versions fit into one environment."""

    record: dict[str, Any]
    repeats: list[Repeat] = field(default_factory=list)

    def takes(self, environment: Mapping[str, Any]) -> bool:
        ours, theirs = packages_of(self.record), packages_of(environment)
        alike = environment.get("torch") == self.record.get("torch") and bool(ours) == bool(theirs)
        if not alike or any(ours.get(name, version) != version for name, version in theirs.items()):
            return False
        local = [*local_packages_of(self.record), *local_packages_of(environment)]
        self.record |= {"packages": ours | theirs, "local_packages": sorted(set(local))}
        return True


def _batches(stored: Results, places: Places) -> tuple[list[_Batch], dict[str, list[Cell]]]:
    """And the cells that cannot be repeated, by the reason."""
    batches: list[_Batch] = []
    left: dict[str, list[Cell]] = {}
    for cells in grouped(stored.cells, lambda cell: (cell.pair, repr(stored.environment_of(cell)))).values():
        try:
            repeat = repeat_of(cells, places)
        except UsageError as reason:
            left.setdefault(str(reason), []).extend(cells)
            continue
        environment = stored.environment_of(cells[0])
        batch = next((each for each in batches if each.takes(environment)), None)
        if batch is None:
            batches.append(batch := _Batch(dict(environment)))
        batch.repeats.append(repeat)
    return batches, left


def _repeated(
    repeats: Sequence[Repeat], environment: Environment, output: OutputFolder | None, log: Path
) -> Iterator[tuple[Cell, Cell]]:
    """Each stored cell with the new one, which carries its environment."""
    for (timeout, catalog), alike in grouped(repeats, lambda each: (each.timeout, each.catalog)).items():
        cases: dict[str, CaseSpec] = {}  # one object for equal cases, which are then looked at once
        pairings = [
            replace(x.pairing, case=cases.setdefault(repr(x.pairing.case), x.pairing.case)) for x in alike
        ]
        found = Runner(environment, Limits(timeout), log, catalog.import_path).run_as_they_are(
            pairings, output
        )
        new = {cell.key: replace(cell, environment=found.environment_of(cell)) for cell in found.cells}
        devices = {cell.params["device"] for cell in found.cells}
        for repeat in alike:
            pairs = [Row(**repeat.pairing.identity(device)).pair for device in devices]
            for old in repeat.cells:
                yield old, next(new[key] for pair in pairs if (key := (*pair, old.probe)) in new)


def _differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    if not packages_of(then):
        yield "The file records no packages but torch, so the others are those installed here."
    for fact in _FACTS:
        if fact in then and then[fact] != now.get(fact, then[fact]):
            yield f"{fact}: {then[fact]} in the file, {now[fact]} now."
    for name, version in packages_of(then).items():
        if name != "torch" and (current := packages_of(now).get(name, "not in use")) != version:
            is_local = name in local_packages_of(then)
            remedy = " It came from no index, so install it yourself." * is_local
            yield f"{name}: {version} in the file, {current} now.{remedy}"


def _open_output(folder: Path, file: Path) -> OutputFolder:
    written = folder.expanduser() / FILE_NAME
    if written.exists() and written.samefile(file):
        raise UsageError(f"--output {folder} would overwrite {file}. Name another folder.")
    return OutputFolder(folder.expanduser().absolute())


def main(arguments: argparse.Namespace) -> int:
    stored, file = load_results(arguments.file), arguments.file.expanduser()
    file = file / FILE_NAME if file.is_dir() else file
    output = _open_output(arguments.output, file) if arguments.output else None
    places = Places(file.resolve())
    with places.from_start():
        return _rerun(stored, places, output)


def _rerun(stored: Results, places: Places, output: OutputFolder | None) -> int:
    batches, left = _batches(stored, places)
    if not batches:
        raise UsageError(
            f"No cell of {places.results.name} can be repeated. {next(iter(left), 'It holds none.')}"
        )
    screen, labels = terminal.console(), Labels(stored)
    terminal.say(screen, "Found elsewhere", (f"{typed}: {found}" for typed, found in places.moved.items()))
    log = output.log if output else temporary_log()
    pairs = [
        pair
        for batch, environment in zip(batches, provide_recorded([x.record for x in batches]), strict=True)
        for pair in _repeated(batch.repeats, environment, output, log)
    ]

    conditions = (
        x for old, new in pairs for x in _differences(stored.environment_of(old), new.environment or {})
    )
    terminal.say(screen, "Not as recorded", dict.fromkeys(conditions), "yellow")
    reasons = (f"{counted(len(x), 'cell')}, such as {labels.both(x[0])}: {why}" for why, x in left.items())
    terminal.say(screen, "Not repeated", reasons, "red")
    differing = [
        f"{labels.both(old)}, {old.probe}: {old.verdict} in the file, {new.verdict} now. {new.detail}"
        for old, new in pairs
        if old.verdict is not new.verdict
    ]
    terminal.say(screen, "Verdicts that differ", differing, "red")
    same = len(pairs) - len(differing)
    terminal.say(screen, "Rerun", [f"The same verdict: {same:,} of {counted(len(stored.cells), 'cell')}."])
    finish(screen, output, log)
    return int(same < len(stored.cells))
