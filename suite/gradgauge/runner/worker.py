"""The inside of a process that runs one job, and what it tells the server."""

import ctypes
import os
import platform
import signal
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle

from gradgauge.errors import UsageError, summarise

# No case can tell whether these are imported.
_WORTH_PRELOADING = ("torch._inductor.", "sympy.", "gradgauge.joint.", "gradgauge.diagnosis.")
_COMPILE_THREADS = "TORCHINDUCTOR_COMPILE_THREADS"
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

_to_server: Connection | None = None


@dataclass(frozen=True)
class WorkerRequest:
    """A pickled callable, with the surroundings that it would have had in the caller."""

    job: bytes
    title: str
    timeout: float
    threads: int
    compile_threads: int
    log: str | None
    folder: str
    import_path: list[str]

    @classmethod
    def of(
        cls,
        title: str,
        job: Callable[[], Any],
        timeout: float,
        threads: int,
        log: Path | None,
        more: Iterable[Path],
    ) -> "WorkerRequest":
        """`more` are further folders for the import path."""
        path = [*(entry or os.getcwd() for entry in sys.path), *map(str, more)]
        return cls(
            cloudpickle.dumps(job),
            title,
            timeout,
            threads,
            int(os.environ.get(_COMPILE_THREADS) or threads),
            str(log.resolve()) if log else None,
            os.getcwd(),
            path,
        )


@dataclass(frozen=True)
class Returned:
    value: Any


@dataclass(frozen=True)
class Refused:
    """The job met a `UsageError`."""

    message: str


@dataclass(frozen=True)
class Failed:
    """The job raised, or its process died or ran out of time.

    Attributes:
        kind: The verdict that follows.
        in_eager: It happened while eager was running, and no backend.
    """

    kind: str
    sentence: str
    in_eager: bool = False

    @classmethod
    def by(cls, error: BaseException) -> "Failed":
        """A backend's errors never get this far, so one that does says nothing against the backend."""
        return cls("inconclusive", f"gradgauge could not go on: {summarise(error).rstrip('.')}")


Outcome = Returned | Refused | Failed


@dataclass(frozen=True)
class Stage:
    clause: str
    in_eager: bool = False


@dataclass(frozen=True)
class Imported:
    modules: list[str]


def unpickled(outcome: Outcome) -> Outcome:
    """A worker's value travels as bytes."""
    return Returned(cloudpickle.loads(outcome.value)) if isinstance(outcome, Returned) else outcome


def announce(stage: str) -> None:
    """Say what is about to happen, to finish the sentence if the process then dies or hangs."""
    if _to_server is not None:
        _to_server.send(Stage(stage))


def announce_eager(what: str) -> None:
    if _to_server is not None:
        _to_server.send(Stage(f"eager was running {what}", in_eager=True))


def log_error(error: BaseException) -> None:
    """Put a traceback into the log. Outside a worker there is no log, and the verdict says enough."""
    if _to_server is not None:
        traceback.print_exception(error)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def reuse_freed_memory() -> None:
    """glibc returns each large block to the kernel, so each copy of a model faults every page in."""
    if _to_server is not None and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def adopt_orphans() -> None:
    """Become the parent of any process that a job leaves behind, even in a session of its own."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def on_death_of_parent(received: signal.Signals) -> None:
    _prctl(_PR_SET_PDEATHSIG, received)


def work(request: WorkerRequest, to_server: Connection, output: int) -> NoReturn:
    """Runs in the forked child."""
    global _to_server
    try:
        _to_server = to_server
        os.setsid()
        on_death_of_parent(signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")  # out of memory, the kernel should take this process and no other
        for stream in (1, 2):
            os.dup2(output, stream)
        before = set(sys.modules)
        outcome = _run(request)
        if not sys.modules["torch"].cuda.is_initialized():  # which an import may have done
            imported = (name for name in sys.modules if name not in before)
            to_server.send(Imported([name for name in imported if name.startswith(_WORTH_PRELOADING)]))
        for buffered in (sys.stdout, sys.stderr):
            with suppress(Exception):
                buffered.flush()
        to_server.send(outcome)
    finally:
        os._exit(0)


def _run(request: WorkerRequest) -> Outcome:
    import torch

    try:
        os.chdir(request.folder)
        sys.path[:] = request.import_path
        del sys.argv[1:]  # a case file may parse them
        torch.set_num_threads(request.threads)
        if request.compile_threads > 1 and torch.cuda.is_available():
            from torch._inductor import config

            config.compile_threads = request.compile_threads  # a graph has dozens of Triton kernels
        torch.manual_seed(0)  # reaches a GPU that the case starts for itself
        # Pickled here, so that the server need not import what the value is made of.
        return Returned(cloudpickle.dumps(cloudpickle.loads(request.job)()))
    except UsageError as error:
        log_error(error)
        return Refused(str(error))
    except SystemExit as stop:
        return Failed("crash", f"The process called exit({stop.code!r})")
    except BaseException as error:
        log_error(error)
        return Failed.by(error)


def environment() -> dict[str, str]:
    """This process's variables, with what a worker needs on top."""
    defaults = {
        # Cells already fill the cores, and each of Inductor's compile workers would import torch again.
        _COMPILE_THREADS: "1",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asks for a GPU without starting CUDA
    }
    tools = str(Path(sys.executable).parent)  # ninja lives here, even if the environment is not activated
    return {**defaults, **os.environ, "PATH": os.pathsep.join([*os.get_exec_path(), tools])}
