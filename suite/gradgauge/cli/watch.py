"""`gradgauge watch`."""

import argparse
import builtins
import importlib.machinery
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradgauge.errors import UsageError
from gradgauge.watching.ledger import DEFAULT_EVERY, DEFAULT_OUTPUT, Ledger

if TYPE_CHECKING:
    from gradgauge.results import Results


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
    add("command", nargs=argparse.REMAINDER, metavar="SCRIPT.py ...", help="the script and its own arguments")
    # All that follows the script is the script's, even an --output.
    parser.allow_abbrev = False
    vars(parser)["parse_intermixed_args"] = parser.parse_args


@contextmanager
def _before_torch_is_imported(act: Callable[[], None]) -> Iterator[None]:
    """Not at once: a script may first set variables that torch reads only on import, such as its threads."""
    plain = builtins.__import__

    def importing(name: str, *args: Any, **kwargs: Any) -> Any:
        is_half_imported = "torch" in sys.modules and not hasattr(sys.modules["torch"], "compiler")
        if name.partition(".")[0] in ("torch", "gradgauge") and waiting and not is_half_imported:
            stop()
            act()
        return plain(name, *args, **kwargs)

    def stop() -> None:
        waiting.clear()
        if builtins.__import__ is importing:
            builtins.__import__ = plain

    waiting, builtins.__import__ = [act], importing
    try:
        yield
    finally:
        stop()


def _run(script: Path, words: list[str]) -> int:
    """As `python script.py` would. Returns its exit status."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = str(script.absolute())
    loader = module.__loader__ = importlib.machinery.SourceFileLoader("__main__", module.__file__)
    sys.argv, sys.path[0] = words, str(script.resolve().parent)
    try:
        exec(loader.source_to_code(script.read_bytes(), module.__file__), vars(module))
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except Exception as error:
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        return 1
    return 0


def _summarise(results: "Results", ledger: Ledger) -> None:
    from gradgauge.report import terminal

    screen = terminal.console(stderr=True)
    lines = [] if results.cells else ["Nothing was judged: the script's own process called no compiled code."]
    for cell in results.cells:
        lines += [f"{cell.scenario}, {cell.backend}: {cell.verdict}. {cell.detail}", *cell.notes]
    terminal.say(screen, "gradgauge watch", lines)
    screen.print(terminal.text(f"Results: {ledger.output.file}"), soft_wrap=True)


def main(arguments: argparse.Namespace) -> int:
    words = arguments.command[arguments.command[:1] == ["--"] :]
    if not words or not Path(words[0]).is_file():
        cause = f"The script {words[0]} is not a file." if words else "No script is named."
        raise UsageError(f"{cause} Type gradgauge watch train.py, or torchrun -m gradgauge watch train.py.")
    ledger, sessions = Ledger(arguments.output), []

    def start() -> None:
        from gradgauge.watching.intercept import watch_everything
        from gradgauge.watching.session import Session

        # A warning could be silenced by the script's filters, or turned into an error.
        sessions.append(Session(arguments.every, lambda: ledger, lambda text: print(text, file=sys.stderr)))
        watch_everything(sessions[0])

    with _before_torch_is_imported(start):
        status = _run(Path(words[0]), words)
    for session in sessions:
        session.settle(everything=True)
    if (results := ledger.close()) is None:
        return status
    _summarise(results, ledger)
    verdicts = [cell.verdict for cell in results.cells]
    return status or int(
        any(each.is_fault for each in verdicts) or not any(each.is_judged for each in verdicts)
    )
