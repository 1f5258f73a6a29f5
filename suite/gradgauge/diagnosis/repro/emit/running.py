"""Running a script as its reader would."""

import math
import os
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path


def run_afresh(text: str, timeout: float) -> "subprocess.CompletedProcess[str]":
    """In a new process, with no graph from Inductor's cache. Raises `subprocess.TimeoutExpired`."""
    with tempfile.TemporaryDirectory(prefix="gradgauge-") as folder:
        (script := Path(folder) / "repro.py").write_text(text, encoding="utf-8")
        return subprocess.run(
            [sys.executable, str(script)],
            env={**os.environ, "TORCH_COMPILE_CACHE_KEY_TAG": uuid.uuid4().hex, "PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=None if math.isinf(timeout) else timeout,
        )
