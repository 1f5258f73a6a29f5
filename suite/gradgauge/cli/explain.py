"""`gradgauge explain`."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from gradgauge.cli import cell
from gradgauge.report import terminal
from gradgauge.results import Verdict

if TYPE_CHECKING:
    from gradgauge.diagnosis.explain.explanation import Explanation, TriedRemedy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    cell.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the explanation as JSON and nothing else")


def main(arguments: argparse.Namespace) -> int:
    return cell.under_release(_explain, arguments)


def _explain(arguments: argparse.Namespace) -> int:
    with cell.request_of(arguments) as request:
        from gradgauge.diagnosis.explain.explanation import explain

        found = explain(request)
    if arguments.json:
        print(json.dumps(asdict(found), indent=1, allow_nan=False))
    else:
        _show(found, request.probe)
    return int(found.verdict is not Verdict.OK)


def _where(found: "Explanation") -> Iterator[str]:
    if found.on_any_model:
        yield "The backend has this fault on any model, even a plain two-layer one."
    else:
        if found.module is not None:
            yield f"Submodule: {found.module or 'the outermost module itself'}"
        lines = (", ".join(ops) + (f" at {line}" if line else "") for line, ops in found.ops.items())
        yield f"Op and line: {'; '.join(lines) or 'not found'}"
    yield f"Stage: {found.stage or 'not found'}"


def _speed(remedy: "TriedRemedy") -> str:
    speed = f"{remedy.speedup:.3g}x eager's speed" if remedy.speedup else "which could not be timed"
    return f"{remedy.title}, {speed}"


def _show(found: "Explanation", probe: str) -> None:
    screen = terminal.console()
    screen.print(terminal.text(f"{found.verdict}. {found.detail}"))
    if not found.verdict.is_fault:
        return
    terminal.say(screen, "Where", _where(found))
    terminal.say(
        screen, "Remedies that did not help", (f"{x.title}: {x.verdict}. {x.detail}" for x in found.rejected)
    )
    terminal.say(
        screen, f"Remedies that pass {probe} on the whole model", map(_speed, found.remedies), "green"
    )
    screen.print()
    if found.remedies:
        best = found.remedies[0]
        print(f"# {_speed(best)}\n{best.code}")  # unwrapped, so that it can be pasted
    elif found.rejected:
        screen.print(
            "No remedy passed, so stay with eager. `gradgauge repro` writes a script for a bug report."
        )
