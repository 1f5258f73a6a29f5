"""Whether a finding's script shows its fault under the running torch."""

import re
import runpy
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from gradgauge.runner.isolation import Isolation
from gradgauge.runner.worker import Returned

FAILS, PASSES, CANNOT_RUN = "fails", "passes", "cannot run"
_PASTED_ERROR = re.compile(r"^# (?:[\w.]+\.)?(\w+Error)\b", re.MULTILINE)


def _outcome(script: str) -> str:
    """Another error than the pasted one, as from a function that this torch lacks, is not the fault."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "repro.py")).write_text(script, encoding="utf-8")
        try:
            runpy.run_path(str(file), run_name="__main__")
        except SystemExit as stop:
            return {0: PASSES, 1: FAILS}.get(stop.code or 0, CANNOT_RUN)
        except Exception as error:
            raised = f"{type(error).__name__}: {error}"  # TorchScript quotes the error that it met
            return FAILS if any(f"{x}:" in raised for x in _PASTED_ERROR.findall(script)) else CANNOT_RUN
    return PASSES


def outcomes(scripts: Mapping[str, str]) -> dict[str, str]:
    """Each script runs in a process of its own."""
    isolation = Isolation(timeout=600)
    replies = {name: isolation.run(name, partial(_outcome, script)) for name, script in scripts.items()}
    return {name: x.value if isinstance(x, Returned) else CANNOT_RUN for name, x in replies.items()}
