"""The fork server: it imports torch once, then forks a worker for each job and watches over it.

It never runs an op and never touches CUDA, so a fork is always safe. It ends when its caller's end
of the socket closes, however the caller died. multiprocessing's own server would import the caller's
main script again in every worker.

The server is two processes, so that if either is killed, the other ends whatever a job has started.
"""

import gc
import os
import signal
import sys
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait

import psutil

from gradgauge.base.util import machine
from gradgauge.probes import PROBES
from gradgauge.runner import worker
from gradgauge.runner.worker import Failed, Outcome, WorkerRequest

_PRELOADED = (
    "torch._dynamo",
    "torch._functorch.aot_autograd",
    "torch._inductor.compile_fx",
    "hydra.utils",
    "gradgauge.backends.function",
    "gradgauge.runner.jobs",
    "gradgauge.runner.timed_step",
    "gradgauge.runner.trial",
    *(f"gradgauge.probes.{name}" for name in PROBES),
)
_POLL_SECONDS = 0.1
_LOG_BYTES_PER_JOB = 1 << 20


class _Supervisor:
    """One worker, from its fork to its end."""

    def __init__(self, request: WorkerRequest, caller: Connection) -> None:
        self._request, self._caller = request, caller
        self._stage = worker.Stage("it was starting")
        self.imported: list[str] = []
        self._printed = bytearray()
        self._dropped = 0
        self._memory_limit = machine.memory_limit()
        self._messages, to_server = Pipe(duplex=False)
        self._output, output = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            caller.close()
            worker.work(request, to_server, output)
        to_server.close()
        os.close(output)
        os.set_blocking(self._output, False)

    def outcome(self) -> Outcome:
        try:
            outcome = self._wait()
        finally:
            _kill_descendants(self._pid)
            while self._read_output():
                pass
            os.close(self._output)
            self._messages.close()
            self._write_log()
        if isinstance(outcome, Failed):
            return Failed(
                outcome.kind, f"{outcome.sentence} while {self._stage.clause}.", self._stage.in_eager
            )
        return outcome

    def _wait(self) -> Outcome:
        deadline = time.monotonic() + self._request.timeout
        process = psutil.Process(self._pid)
        sources: list[Connection | int] = [self._caller, self._messages, self._output]
        while True:
            ready = wait(sources, _POLL_SECONDS)
            if self._caller in ready:
                raise SystemExit
            if self._output in ready and not self._read_output():
                sources.remove(self._output)
            if self._messages in ready:
                try:
                    message = self._messages.recv()
                except (EOFError, OSError):
                    sources.remove(self._messages)
                    continue
                if isinstance(message, worker.Imported):
                    self.imported = message.modules
                elif isinstance(message, worker.Stage):
                    self._stage = message
                else:
                    return message
            elif process.status() == psutil.STATUS_ZOMBIE and not (
                self._messages in sources and self._messages.poll()
            ):
                return Failed("crash", _death(os.waitpid(self._pid, 0)[1]))
            if time.monotonic() > deadline:
                return Failed("timeout", f"The limit of {self._request.timeout:g} s ran out")
            with suppress(psutil.Error):
                if process.memory_info().rss > self._memory_limit:
                    return Failed(
                        "crash", f"The process was stopped at {self._memory_limit / 2**30:.1f} GiB of memory"
                    )

    def _read_output(self) -> bool:
        try:
            chunk = os.read(self._output, 1 << 16)
        except BlockingIOError:
            return False
        self._printed += chunk
        if (surplus := len(self._printed) - _LOG_BYTES_PER_JOB) > 0:
            del self._printed[:surplus]  # the end says most about a failure
            self._dropped += surplus
        return bool(chunk)

    def _write_log(self) -> None:
        if self._request.log and self._printed:
            cut = f" (the first {self._dropped:,} bytes are left out)" if self._dropped else ""
            with suppress(OSError), open(self._request.log, "ab") as log:
                log.write(
                    f"==== {self._request.title}{cut}\n".encode(errors="replace") + self._printed + b"\n"
                )


def _death(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return f"The process exited with status {code}"
    hint = ", as when memory runs out," if -code == signal.SIGKILL else ""
    return f"The process died of {signal.Signals(-code).name}{hint}"


def _kill_descendants(pid: int) -> None:
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)
    _kill_orphans()


def _kill_orphans() -> None:
    with suppress(ChildProcessError):  # raised once no child is left
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for orphan in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        orphan.kill()


def serve(caller: Connection) -> None:
    worker.adopt_orphans()
    if server := os.fork():
        caller.close()
        os.waitpid(server, 0)
        _kill_orphans()
    else:
        _fork_workers(caller)


def _fork_workers(caller: Connection) -> None:
    os.setsid()  # a signal to the process group must not reach both halves
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    worker.on_death_of_parent(signal.SIGTERM)
    worker.adopt_orphans()
    gc.disable()  # collections would take half of the time of these imports
    for module in _PRELOADED:
        with suppress(ImportError):  # whatever needs a module that torch has lost will say so
            import_module(module)
        if caller.poll():
            return
    import_module("gradgauge.base.compat").share_compiler_checks()
    gc.freeze()  # or a worker's first collection would copy every page
    gc.enable()
    with suppress(EOFError, OSError):
        caller.send("ready")
        imported: list[str] = []
        while True:
            request = caller.recv()
            _preload(imported)
            caller.send((supervisor := _Supervisor(request, caller)).outcome())
            imported = supervisor.imported


def _preload(modules: list[str]) -> None:
    """What one worker had to import, the next ones will find."""
    for module in modules:
        with suppress(Exception):
            import_module(module)
    if "torch._inductor.lowering" in modules:
        import_module("gradgauge.base.compat").hash_torch_once()
    gc.freeze()


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
    os._exit(0)  # the caller waits for this, and tearing torch down takes a third of a second
