"""`gradgauge watch`."""

import argparse
from functools import partial
from pathlib import Path

from gradgauge.diagnosis.watching import script
from gradgauge.diagnosis.watching.ledger import DEFAULT_EVERY, DEFAULT_OUTPUT, Ledger
from gradgauge.errors import UsageError
from gradgauge.results import Verdict


def _steps(typed: str) -> int:
    if not (typed.isascii() and typed.isdigit() and int(typed)):
        raise argparse.ArgumentTypeError(f"{typed!r} is no number of steps; give a whole number above 0")
    return int(typed)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    every = f"check every Nth step, besides the first and those after a recompile; default: {DEFAULT_EVERY}"
    add("--every", type=_steps, default=DEFAULT_EVERY, metavar="N", help=every)
    output = f"write results.json and cases/ here; default: {DEFAULT_OUTPUT}"
    add("--output", type=Path, default=DEFAULT_OUTPUT, metavar="DIR", help=output)
    add("-m", dest="is_module", action="store_true", help="run PACKAGE.MODULE, as python -m does")
    add("command", nargs=argparse.REMAINDER, metavar="SCRIPT.py ...", help="the script and its own arguments")
    # All that follows the script is the script's, even an --output.
    parser.allow_abbrev = False
    vars(parser)["parse_intermixed_args"] = parser.parse_args


def _conclude(ledger: Ledger) -> int:
    from gradgauge.report import terminal

    if (results := ledger.close()) is None:
        return 0
    screen = terminal.console(stderr=True)
    lines = [] if results.cells else ["Nothing was judged: the script called no compiled code."]
    for cell in results.cells:
        lines += [f"{cell.scenario}, {cell.backend}: {cell.verdict}. {cell.detail}", *cell.notes]
    terminal.say(screen, "gradgauge watch", lines)
    screen.print(terminal.text(f"Results: {ledger.output.file}"), soft_wrap=True)
    return int({cell.verdict for cell in results.cells} != {Verdict.OK})


def main(arguments: argparse.Namespace) -> int:
    words = arguments.command[arguments.command[:1] == ["--"] :]
    if not (words and (arguments.is_module or Path(words[0]).is_file())):
        cause = f"The script {words[0]} is not a file." if words else "No script is named."
        raise UsageError(f"{cause} Type gradgauge watch train.py, or gradgauge watch -m package.train.")
    ledger = Ledger(arguments.output)
    watch = script.Watch(ledger, arguments.every)
    return script.run(words, arguments.is_module, watch, partial(_conclude, ledger))
