"""Running a job in a process of its own, through fork servers that are kept between runs."""

import atexit
import getpass
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gradgauge
from gradgauge.base.util import machine
from gradgauge.base.util.files import is_private, private_folder
from gradgauge.errors import UsageError
from gradgauge.runner import worker
from gradgauge.runner.worker import Failed, Outcome, WorkerRequest

_INDUCTOR_CACHE = "TORCHINDUCTOR_CACHE_DIR"
_SHUTDOWN_SECONDS = 10
_MOST_WORKERS = 4  # each holds several copies of the model


def share_cores(workers: int | None = None, threads: int | None = None) -> tuple[int, int]:
    """How many cells run at once, and the threads of each. Timings use as many, to share compile caches."""
    cores = len(machine.cores())
    crowd = min(cores, _MOST_WORKERS)
    return workers or crowd, threads or cores // crowd


def _server_environment() -> dict[str, str]:
    variables = {**worker.environment(), "PYTHONUNBUFFERED": "1"}
    variables.pop("PYTEST_CURRENT_TEST", None)  # it changes with each test, and a server must outlive that
    # Inductor loads the code in its cache, which lies in /tmp by default, where anybody may have made it.
    default = Path(tempfile.gettempdir(), f"torchinductor_{_user()}")
    if not is_private(cache := Path(variables.get(_INDUCTOR_CACHE, default))):
        variables[_INDUCTOR_CACHE] = str(private_folder(cache))
    return variables


def _user() -> str:
    """As Inductor spells it."""
    try:
        return re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"


class _Server:
    def __init__(self) -> None:
        if not hasattr(os, "fork"):
            raise UsageError("Isolating cells needs fork(). Use Linux, macOS or WSL, or pass isolate=False.")
        self.environment = _server_environment()
        self._socket, theirs = socket.socketpair()
        self._connection = Connection(os.dup(self._socket.fileno()))
        self._is_ready = False
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "gradgauge.runner.server", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._complaints,
                stderr=self._complaints,
                env=self.environment,
                # Not the caller's folder, where a file such as random.py would replace the real module.
                cwd=Path(gradgauge.__file__).parent.parent,
                start_new_session=True,
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, request: WorkerRequest) -> Outcome:
        try:
            if not self._is_ready:
                self._is_ready = bool(self._connection.recv())
            self._connection.send(request)
            return self._connection.recv()
        except (EOFError, OSError):
            self.hang_up()
            self._process.wait()
            if self._is_ready:
                return Failed("crash", "The fork server died during this cell.")
            self._complaints.seek(0)
            last = (
                self._complaints.read().decode(errors="replace").strip().splitlines() or ["it was killed"]
            )[-1]
            raise UsageError(f"A worker could not start: {last}. Check that `import torch` works.") from None

    def hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        try:
            self._process.wait(_SHUTDOWN_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
        for handle in (self._connection, self._socket, self._complaints):
            handle.close()


_idle: list[_Server] = []
_lock = threading.Lock()
if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
def close_servers() -> None:
    for server in _idle:
        server.hang_up()
    while _idle:
        _idle.pop().close()


@dataclass
class Isolation:
    """Runs jobs from any number of threads, each in a new process."""

    timeout: float
    threads: int = 1
    log: Path | None = None
    import_path: tuple[Path, ...] = ()
    _busy: set[_Server] = field(default_factory=set)
    _is_stopped: bool = False

    def warm_up(self, count: int) -> None:
        """Start servers now, so that they import torch side by side."""
        servers = [self._take() for _ in range(count)]
        for server in servers:
            self._give_back(server)

    def run(self, title: str, job: Callable[[], Any]) -> Outcome:
        request = WorkerRequest.of(title, job, self.timeout, self.threads, self.log, self.import_path)
        server = self._take()
        try:
            outcome = server.run(request)
        except BaseException:
            server.close()  # it may still be busy with this job
            raise
        finally:
            self._give_back(server)
        return worker.unpickled(outcome)

    def stop(self) -> None:
        """End the jobs that are running, and accept no more."""
        with _lock:
            self._is_stopped = True
            for server in self._busy:
                server.hang_up()

    def _take(self) -> _Server:
        with _lock:
            if self._is_stopped:
                raise InterruptedError
            # torch reads many variables when it is imported, so a server fits only its own environment.
            wanted = _server_environment()
            others = [x for x in _idle if x.environment != wanted]
            for server in {*others[:-_MOST_WORKERS], *(x for x in _idle if not x.is_alive)}:
                _idle.remove(server)
                server.close()
            fitting = [n for n, x in enumerate(_idle) if x.environment == wanted]
            server = _idle.pop(fitting[-1]) if fitting else _Server()
            self._busy.add(server)
            return server

    def _give_back(self, server: _Server) -> None:
        with _lock:
            self._busy.discard(server)
            if server.is_alive and not self._is_stopped:
                _idle.append(server)
                return
        server.close()
