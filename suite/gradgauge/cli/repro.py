"""`gradgauge repro`."""

import argparse
import shlex
import sys
from pathlib import Path

from gradgauge.base.util.files import replace_file
from gradgauge.base.util.own_files import refuse_users_file
from gradgauge.cli import cell
from gradgauge.errors import UsageError
from gradgauge.report import terminal
from gradgauge.runner.catalog.sources import FileSource
from gradgauge.runner.specs import CaseSpec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    cell.add_arguments(parser)
    add("--output", required=True, type=Path, metavar="SCRIPT.py", help="where to write the script")
    add(
        "--full",
        action="store_true",
        help="write the script with its own harness, in place of the short form",
    )
    add(
        "--allow-faults",
        action="store_true",
        help="write a faulty cell's calls unshrunk too; the script exits 1 only on a difference that is new",
    )


def _prepare(output: Path, case: CaseSpec) -> None:
    """Refuse now, and not after minutes of shrinking."""
    if output.is_dir():
        raise UsageError(f"{output} is a folder. Give a file name, such as {output / 'repro.py'}.")
    if isinstance(case.source, FileSource) and output.exists() and output.samefile(case.source.path):
        raise UsageError(f"{output} is the case file itself. Give --output another name.")
    refuse_users_file(
        output, "# Exits 1 if the two differ, and 0 if they do not.", "# Written by gradgauge repro"
    )
    output.parent.mkdir(parents=True, exist_ok=True)


def _cannot_write(output: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot write {output}: {error.strerror}. Choose another place for it.")


def main(arguments: argparse.Namespace) -> int:
    return cell.under_release(_write, arguments)


def _write(arguments: argparse.Namespace) -> int:
    output, screen = arguments.output.expanduser(), terminal.console()
    with cell.request_of(arguments) as request:
        from gradgauge.diagnosis.repro.reproduce import reproduce
        from gradgauge.diagnosis.repro.request import NotReproduced

        try:
            _prepare(output, request.case)
        except OSError as error:
            raise _cannot_write(output, error) from None
        try:
            made = reproduce(request, arguments.allow_faults, arguments.full)
        except NotReproduced as reason:
            print(f"gradgauge: No script was written: {reason}.", file=sys.stderr)
            return 1
    try:
        replace_file(output, made.text.encode())
    except OSError as error:
        raise _cannot_write(output, error) from None
    for title, fact in made.facts.items():
        screen.print(terminal.text(f"{title}: {fact}"))
    terminal.say(screen, "In a fresh process it prints", made.printed.splitlines()[-20:])
    screen.print()
    screen.print(terminal.text(f"Script: {output}"), soft_wrap=True)
    if arguments.torch is not None:
        command = shlex.join([sys.executable, str(output)])
        screen.print(terminal.text(f"Run it under that release with: {command}"), soft_wrap=True)
    return 0
