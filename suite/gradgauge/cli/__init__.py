"""The `gradgauge` command. Each subcommand is a module with `add_arguments` and `main`."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import FrameType

import gradgauge
from gradgauge.base.util import names
from gradgauge.errors import UsageError

_COMMANDS = {
    "run": "the built-in matrix, or a Hydra sweep of it",
    "check": "your own model: is each backend's gradient right, and how fast is it?",
    "watch": "run a training script, and compare its real compiled steps with eager",
    "partition": "how a model would be split for an engine, with no GPU",
    "explain": "where a cell's fault lies, and a remedy that is verified",
    "repro": "write a small script that shows a cell's fault",
    "hunt": "look for new faults in generated programs",
    "rerun": "repeat a results file's cells in the package versions that it records",
    "report": "draw the dashboard for results files",
    "compare": "changed verdicts and speeds between two results files, or two versions",
    "list": "scenarios, probes and backends",
}


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(number: int, frame: FrameType | None) -> None:
    raise _Terminated


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gradgauge",
        description=gradgauge.__doc__,
        epilog="commands:\n" + "\n".join(f"  {name:<11}{purpose}" for name, purpose in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"gradgauge {gradgauge.__version__}")
    parser.add_argument("command", metavar="COMMAND", help="one of those below; each has its own --help")
    return parser


def _dispatch(arguments: Sequence[str]) -> int:
    name = names.resolve("command", _parser().parse_args(arguments[:1]).command, _COMMANDS)
    if name != "watch":  # whose signals are the script's
        signal.signal(signal.SIGTERM, _terminate)
    command = import_module(f"{__name__}.{name}")
    parser = argparse.ArgumentParser(prog=f"gradgauge {name}", description=_COMMANDS[name])
    command.add_arguments(parser)
    return command.main(parser.parse_intermixed_args(arguments[1:]))


def main(arguments: Sequence[str] | None = None) -> int:
    outer = signal.getsignal(signal.SIGTERM)
    try:
        return _dispatch(sys.argv[1:] if arguments is None else arguments)
    except UsageError as error:
        print(f"gradgauge: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        return 128 + (signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT)
    finally:
        if signal.getsignal(signal.SIGTERM) is _terminate:
            signal.signal(signal.SIGTERM, outer)
