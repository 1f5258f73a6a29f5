"""Calling the command as a user would."""

import json
import textwrap

from gradgauge.cli import main


def write_case(folder, body, name="model.py"):
    path = folder / name
    path.write_text("import os, torch\n" + textwrap.dedent(body), encoding="utf-8")
    return path


def check_json(capsys, path, *flags):
    """The exit status and the cells, by backend. Only the first probe runs, and nothing is timed."""
    status = main(["check", str(path), "--json", "--no-timing", "--probe", "first_order", *flags])
    return status, {cell["backend"]: cell for cell in json.loads(capsys.readouterr().out)["cells"]}
