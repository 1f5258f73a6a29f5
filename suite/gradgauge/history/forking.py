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

import cloudpickle

from gradgauge.runner import server
from gradgauge.runner.worker import Outcome, Request, Returned

_THREADS = 1  # so that a series does not depend on the number of cores


def _set_variables() -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])


def preload_in_asv_server() -> None:
    """Elsewhere, such as in discovery, nothing is forked and the import would be wasted."""
    if sys.argv[1:2] == ["run_server"]:
        _set_variables()
        for module in ("torch._inductor.compile_fx", "gradgauge.runner.trial"):
            import_module(module)


@dataclass(frozen=True)
class Forked:
    _connection: Connection
    _timeout: float
    _import_path: tuple[Path, ...]

    def run(self, title: str, job: Callable[[], Any]) -> Outcome:
        path = [*sys.path, *map(str, self._import_path)]
        self._connection.send(
            Request(
                job=cloudpickle.dumps(job),
                title=title,
                timeout=self._timeout,
                threads=_THREADS,
                log=None,
                folder=os.getcwd(),
                import_path=path,
            )
        )
        outcome = self._connection.recv()
        return Returned(cloudpickle.loads(outcome.value)) if isinstance(outcome, Returned) else outcome

    def stop(self) -> None:
        self._connection.close()


@contextmanager
def forked(timeout: float, import_path: tuple[Path, ...], variables: Mapping[str, str]) -> Iterator[Forked]:
    ours, theirs = Pipe()
    pid = os.fork()
    if pid == 0:
        try:
            ours.close()
            _set_variables()
            os.environ.update(variables)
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
