"""Isolation for a benchmark process.

asv starts a process for every figure, and a new fork server in each would import torch each time.
So torch is imported once, in asv's own fork server, and ours is forked from the benchmark process.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from gradgauge.runner import server, worker
from gradgauge.runner.worker import Outcome, WorkerRequest

_THREADS = 1  # so that a series does not depend on the number of cores


def preload_in_asv_server() -> None:
    """Elsewhere, such as in discovery, nothing is forked and the import would be wasted."""
    if sys.argv[1:2] == ["run_server"]:
        os.environ.update(worker.environment())
        for module in ("torch._inductor.compile_fx", "gradgauge.runner.trial"):
            import_module(module)


@dataclass(frozen=True)
class Forked:
    _connection: Connection
    _timeout: float
    _import_path: tuple[Path, ...]

    def run(self, title: str, job: Callable[[], Any]) -> Outcome:
        self._connection.send(WorkerRequest.of(title, job, self._timeout, _THREADS, None, self._import_path))
        return worker.unpickled(self._connection.recv())

    def stop(self) -> None:
        self._connection.close()


@contextmanager
def forked(timeout: float, import_path: tuple[Path, ...], variables: Mapping[str, str]) -> Iterator[Forked]:
    ours, theirs = Pipe()
    pid = os.fork()
    if pid == 0:
        try:
            ours.close()
            os.environ.update({**worker.environment(), **variables})
            server.serve(theirs)
        finally:
            os._exit(0)
    theirs.close()
    try:
        ours.recv()
        yield Forked(ours, timeout, import_path)
    finally:
        ours.close()
        os.waitpid(pid, 0)
