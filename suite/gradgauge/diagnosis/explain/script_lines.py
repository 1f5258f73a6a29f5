"""From a line of a case file that `watch` wrote, back to the line of the script that it was copied from."""

import json
import re
from collections.abc import Callable
from pathlib import Path

ORIGINS = "# The script's name, the last line from it, and where each run of its lines began there: "


def script_lines(case_file: Path) -> Callable[[str], str]:
    """A function that rewrites each `case.py:N` in a text. Any other case file's lines stay as they are."""
    found = case_file.read_bytes().partition(f"\n{ORIGINS}".encode())[2]
    if not found:
        return lambda text: text
    script, last, starts = json.loads(found.splitlines()[0])

    def moved(place: re.Match[str]) -> str:
        line = int(place[1])
        start = max((int(each) for each in starts if int(each) <= line <= last), default=None)
        return place[0] if start is None else f"{script}:{starts[str(start)] + line - start}"

    return lambda text: re.sub(rf"{re.escape(case_file.name)}:(\d+)", moved, text)
