"""The `gradgauge repro` and `gradgauge explain` commands for a cell."""

import json
import shlex
from itertools import pairwise

from gradgauge.results import Cell

_FLAGS = ("size", "dtype", "seed", "device", "warmup", "torch")


def repro_command(cell: Cell) -> str | None:
    return _command("repro", cell, "--output", "repro.py")


def explain_command(cell: Cell) -> str | None:
    return _command("explain", cell) if cell.verdict.is_fault else None


def _command(name: str, cell: Cell, *more: str) -> str | None:
    """None for a cell that was not run from the command line, or that was not judged."""
    try:
        words = shlex.split(cell.command or "")
    except ValueError:
        return None
    if not cell.verdict.is_judged or words[:2] not in (["gradgauge", "check"], ["gradgauge", "run"]):
        return None
    rest = words[2:] if words[1] == "check" else _for_scenario(cell, words)
    return shlex.join(["gradgauge", name, *rest, *more])


def _for_scenario(cell: Cell, run: list[str]) -> list[str]:
    params = dict(cell.params)
    variant, options = params.pop("variant", None), params.pop("options", {})
    words = [f"{cell.scenario}:{variant}" if variant else cell.scenario]
    words += ["--backend", cell.backend, "--probe", cell.probe]
    for key, value in params.items():
        words += [f"--{key}", str(value)] if key in _FLAGS else ["--set", f"{key}={json.dumps(value)}"]
    for key, value in options.items() if isinstance(options, dict) else ():
        words += ["--option", f"{key}={json.dumps(value)}"]
    return words + [word for pair in pairwise(run) if pair[0] == "--config-dir" for word in pair]
