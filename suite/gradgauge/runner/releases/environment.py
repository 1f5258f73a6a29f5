"""Calling a function in an environment."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from gradgauge.errors import UsageError

Value = TypeVar("Value")

# With -c the current folder leads the path, where a file such as random.py would replace the real module.
_PROGRAM = f"import sys; sys.path[:] = filter(None, sys.path); import {__name__} as home; home._answer()"
_SHUTDOWN_SECONDS = 30


@dataclass(frozen=True)
class Environment:
    """Without `python`, it is the running one.

    Attributes:
        torch: Its version of torch.
        replaces: The folders of the running environment that it has its own view of.
    """

    torch: str
    python: Path | None = None
    replaces: tuple[str, ...] = ()

    @property
    def release(self) -> str:
        """The version without its build's label, as rows and commands name it."""
        return self.torch.partition("+")[0]

    def variables(self) -> dict[str, str]:
        """This process's, for one that starts in the environment."""
        folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        kept = (each for each in folders if each and os.path.abspath(each) not in self.replaces)
        tools = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])  # for ninja
        return {**os.environ, "PYTHONPATH": os.pathsep.join(kept), "PATH": tools}

    def call(self, function: Callable[[], Value]) -> Value:
        """It shares this process's folder and streams, and ends with this process."""
        if self.python is None:
            return function()
        path = [each for each in map(os.path.abspath, sys.path) if each not in self.replaces]
        with tempfile.TemporaryDirectory(prefix="gradgauge-") as folder:
            Path(folder, "question").write_bytes(pickle.dumps((self.torch, path)) + pickle.dumps(function))
            status = self._run(folder)
            answer = Path(folder, "answer")
            if not answer.exists():
                raise UsageError(
                    f"gradgauge ended with status {status} under torch {self.torch}. "
                    f"If its environment is damaged, remove {self.python.parents[2]}."
                )
            value, error = pickle.loads(answer.read_bytes())
        if error:
            raise error
        return value

    def _run(self, folder: str) -> int:
        sys.stdout.flush()
        command = [str(self.python), "-c", _PROGRAM, folder]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, env=self.variables())
        try:
            return child.wait()
        finally:
            with suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=_SHUTDOWN_SECONDS)  # closes its input, which interrupts it
            child.kill()


def _interrupt(*_: object) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # Ctrl-C arrives twice: itself, and through the caller
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def _end_with_caller(lifeline: int) -> None:
    os.read(lifeline, 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _answer() -> None:
    """Runs in the environment."""
    folder = Path(sys.argv.pop())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    threading.Thread(target=_end_with_caller, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that a case that reads its input does not hang
    answer: tuple[object, BaseException | None]
    try:
        with (folder / "question").open("rb") as question:
            torch, path = pickle.load(question)
            sys.path += [each for each in path if each not in sys.path]
            if version("torch") != torch:
                raise UsageError(
                    f"torch {version('torch')} comes before {torch} on the import path. Check PYTHONPATH."
                )
            answer = pickle.load(question)(), None
    except (UsageError, KeyboardInterrupt) as error:
        answer = None, error
    with suppress(FileNotFoundError):  # the caller is gone
        (folder / "answer").write_bytes(pickle.dumps(answer))
