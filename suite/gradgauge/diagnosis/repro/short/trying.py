"""A short script is kept only if it shows the fault in a fresh process, and passes with nothing compiled."""

import re
import textwrap
from collections.abc import Iterable, Mapping

from gradgauge.diagnosis.repro.emit.running import run_afresh
from gradgauge.diagnosis.repro.short.writing import Draft

WRITTEN_BY = "# Written by gradgauge repro under"
# How a gradient that is missing shows, besides in a failed comparison.
_SILENT = re.compile("AssertionError|GradcheckError|No comparison|does not require grad|not have been used")
# Eager's right answer to a write between its forward and its backward.
_REFUSED_WRITE = "modified by an inplace operation"
_WIDTH = 160


def shown(drafts: Iterable[Draft], facts: Mapping[str, str], timeout: float) -> tuple[str, str] | None:
    """The first draft that holds, with its output and the versions as comments, and that output."""
    for draft in drafts:
        control = run_afresh(draft.control, timeout) if draft.control else None
        if control and control.returncode and (draft.raises or _REFUSED_WRITE not in control.stderr):
            continue
        ran = run_afresh(draft.text, timeout)
        errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", ran.stderr, re.M)
        expected = re.findall(r"raised (\w+)", facts["Verdict"])[:1] if draft.raises else []
        if (
            ran.returncode == 1
            and errors
            and (expected[0] in ran.stderr if expected else _SILENT.search(errors[-1]))
        ):
            values = "".join(ran.stdout.rpartition("eager:")[1:]) if "eager:" in ran.stdout else ""
            output = [textwrap.shorten(x, _WIDTH, placeholder=" ...") for x in (values, errors[-1]) if x]
            return draft.text + "\n" + _comments(output, facts, draft.control is None), "\n".join(output)
    return None


def _comments(output: Iterable[str], facts: Mapping[str, str], is_eagers: bool) -> str:
    stage = "eager PyTorch itself, with no compiler" if is_eagers else facts["First stage that goes wrong"]
    lines = [*(f"# {line}" for line in output), f"{WRITTEN_BY} {facts['Versions']}. At fault: {stage}."]
    return "".join("".join(x if x.isprintable() else " " for x in line) + "\n" for line in lines)
