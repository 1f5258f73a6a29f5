"""`gradgauge compare`."""

import argparse
import math
from collections.abc import Sequence
from typing import Any

from gradgauge.cli import arguments as shared
from gradgauge.cli import compare_run
from gradgauge.errors import UsageError
from gradgauge.report import terminal
from gradgauge.results import Cell, Row, load_results
from gradgauge.results.comparison import SMALLEST_CHANGE, SpeedChange, VerdictChange, compare
from gradgauge.runner.specs import DEFAULT_TIMEOUT

_ROWS_NAMED = 5


def _percent(typed: str) -> float:
    try:
        value = float(typed.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{typed!r} is no percentage; give a number such as 5")
    return value / 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "old",
        metavar="OLD",
        help="a results.json or its folder; with --run, a git revision, a folder or a Python executable",
    )
    add("new", metavar="NEW", help="the same for the later version")
    add(
        "--threshold",
        type=_percent,
        default=SMALLEST_CHANGE,
        metavar="PERCENT",
        help=f"the smallest change in speed that counts; default: {SMALLEST_CHANGE * 100:g}",
    )
    add(
        "--seconds",
        type=_percent,
        metavar="PERCENT",
        help="also count a change in bare seconds above this; for a quiet machine",
    )
    add("--run", metavar="FILE", help="run this case in OLD and in NEW, in processes that take turns")
    _add_run_options(parser.add_argument_group("with --run"))


def _add_run_options(group: Any) -> None:
    add = group.add_argument
    add("--backend", default="inductor", metavar="A", help="default: inductor")
    add("--probe", action="append", default=[], metavar="P,Q", help="to judge besides first_order")
    shared.add_pairs(group, "--option", "for the backend")
    shared.add_device(group)
    shared.add_seconds(group, "--timeout", DEFAULT_TIMEOUT, "for each cell, compile or step")
    shared.add_seconds(group, "--timing-seconds", 1.0, "for each pair of processes")
    add("--json", action="store_true", help="print the comparison as JSON and nothing else")
    shared.add_config_dir(group)


def _refuse_run_options(arguments: argparse.Namespace) -> None:
    _add_run_options(parser := argparse.ArgumentParser())
    for name, default in vars(parser.parse_args([])).items():
        if getattr(arguments, name) != default:
            raise UsageError(f"--{name.replace('_', '-')} needs --run FILE. Add that, or leave it out.")


def _who(row: Row) -> str:
    params = " ".join(f"{key}={value}" for key, value in row.params.items() if key != "variant")
    probe = f", {row.probe}" if isinstance(row, Cell) else ""
    return f"{row.case_label}, {row.backend}{probe}" + (f" ({params})" if params else "")


def _verdict(change: VerdictChange) -> str:
    return f"{_who(change.new)}: {change.old.verdict} -> {change.new.verdict}. {change.new.detail}"


def _size(change: SpeedChange) -> str:
    return f"{change.factor - 1:.1%} slower" if change.factor > 1 else f"{1 / change.factor - 1:.1%} faster"


def _speed(change: SpeedChange) -> str:
    return (
        f"{_who(change.new)}: {_size(change)}, speed-up {change.old.speedup:.3g}x -> "
        f"{change.new.speedup:.3g}x (noise {change.noise:.1%})."
    )


def _seconds(change: SpeedChange) -> str:
    before, after = (terminal.duration(timing.seconds) for timing in (change.old, change.new))
    return f"{_who(change.new)}: {_size(change)}, {before} -> {after}."


def _some(rows: Sequence[Row]) -> list[str]:
    named = [
        f"{_who(row)}: {row.verdict if isinstance(row, Cell) else 'timing'}" for row in rows[:_ROWS_NAMED]
    ]
    return [*named, f"and {len(rows) - _ROWS_NAMED} more"] if len(rows) > _ROWS_NAMED else named


def main(arguments: argparse.Namespace) -> int:
    if arguments.run is not None:
        if arguments.seconds is not None:
            raise UsageError("--run compares seconds already. Set its limit with --threshold.")
        return compare_run.main(arguments)
    _refuse_run_options(arguments)
    old, new = load_results(arguments.old), load_results(arguments.new)
    found = compare(old, new, arguments.threshold, arguments.seconds)
    screen = terminal.console()
    screen.print(terminal.text(f"Compared {found.cells} cells and {found.timings} timings."))
    terminal.say(screen, "Warning: the machines or settings differ", found.differences, "yellow")
    if not (found.cells or found.timings):
        raise UsageError(
            "These runs share no row, so nothing was compared. "
            "Run both with the same scenarios, backends, size, dtype, seed and device."
        )
    for heading, is_regression, style in (("Regressions", True, "red"), ("Other changes", False, "")):
        sentences = [
            *(_verdict(change) for change in found.verdicts if change.is_regression is is_regression),
            *(_speed(change) for change in found.speeds if change.is_regression is is_regression),
            *(_seconds(change) for change in found.seconds if change.is_regression is is_regression),
        ]
        terminal.say(screen, heading, sentences, style)
    drifted = "Moved together with eager, by the model or by the machine's load; --seconds counts these"
    terminal.say(screen, drifted, map(_seconds, found.drifts))
    terminal.say(screen, "Only in the old run", _some(found.only_old))
    terminal.say(screen, "Only in the new run", _some(found.only_new))
    if not (found.verdicts or found.speeds or found.seconds):
        screen.print(terminal.text("\nNo verdict changed, and no speed beyond the noise."))
    if max(found.noise, default=0) > 2 * max(arguments.threshold, SMALLEST_CHANGE):
        advice = f"A change of up to {max(found.noise):.1%} could hide in the noise."
        remedy = "Raise timing_seconds (for check, --timing-seconds) in both runs, or use a steadier machine."
        screen.print(terminal.text(f"{advice} {remedy}"))
    return 1 if found.regressions else 0
