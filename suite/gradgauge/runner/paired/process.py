"""Starting a version's process, and talking to it."""

import json
import math
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gradgauge.errors import UsageError
from gradgauge.runner import worker
from gradgauge.runner.paired.versions import SIDE, Version

# How much freed memory glibc hands back, only to fault it in again on the next step, is luck that differs
# between two processes of the same code. With these limits it hands back only blocks beyond 32 MiB.
_STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(1 << 32), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}


class SideProcess:
    """It starts on its request at once. `reply` waits for that, and `turn` asks for one more."""

    def __init__(self, version: Version, request: Mapping[str, Any], timeout: float) -> None:
        self._name, self._timeout = version.name, timeout
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(None if math.isinf(timeout) else timeout)
        self._replies = self._socket.makefile("rb")
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115
        environment = _STEADY_HEAP | worker.environment()
        if given := environment.get("PYTHONPATH"):  # the process starts in another folder
            environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, given.split(os.pathsep)))
        environment.pop("PYTHONSAFEPATH", None)  # it would hide the version's gradgauge
        with theirs:
            self._process = subprocess.Popen(
                [version.python, "-m", SIDE, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._printed,
                stderr=self._printed,
                env=environment,
                cwd=version.home,
                start_new_session=True,
            )
        self._send(json.dumps(request, default=str))

    def __enter__(self) -> "SideProcess":
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        for handle in (self._replies, self._socket, self._printed):
            handle.close()

    def turn(self) -> float:
        self._send("")
        return self.reply()

    def reply(self) -> Any:
        try:
            line = self._replies.readline()
        except TimeoutError:
            raise UsageError(
                f"{self._name} gave no answer in {self._timeout:g} s. Raise --timeout."
            ) from None
        except OSError:
            line = b""
        if not line:
            self._printed.seek(0)
            last = self._printed.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise UsageError(
                f"The process for {self._name} ended ({last or 'it printed nothing'}). It needs a Python "
                "with torch and gradgauge's other dependencies, and a step that does not crash."
            )
        reply = json.loads(line)
        if "error" in reply:
            raise UsageError(f"In {self._name}: {reply['error']}")
        return reply["value"]

    def _send(self, line: str) -> None:
        with suppress(OSError):  # `reply` says why
            self._socket.sendall(line.encode() + b"\n")
