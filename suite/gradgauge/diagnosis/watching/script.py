"""Running a script as `python` would, with a watch on what it compiles. Nothing here imports torch."""

import atexit
import builtins
import importlib.machinery
import multiprocessing.spawn
import os
import runpy
import signal
import sys
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from gradgauge.diagnosis.watching.ledger import Ledger
from gradgauge.errors import Unsupported

if TYPE_CHECKING:
    from gradgauge.diagnosis.watching.session import Session


class Watch:
    """It starts when torch is imported: a script may first set variables that torch reads only then."""

    def __init__(self, ledger: Ledger, every: int) -> None:
        self._ledger, self._every = ledger, every
        self.session: Session | None = None
        self._import, self._prepare = builtins.__import__, multiprocessing.spawn.get_preparation_data
        self._is_waiting = True
        builtins.__import__ = self._importing
        multiprocessing.spawn.get_preparation_data = self._preparing

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, (self._ledger, self._every)

    def _preparing(self, name: str) -> dict[str, Any]:
        """A spawned child unpickles this before it imports the script, which puts a watch there too."""
        return {**self._prepare(name), "gradgauge": self}

    def _importing(self, name: str, *args: Any, **kwargs: Any) -> Any:
        is_half_imported = "torch" in sys.modules and not hasattr(sys.modules["torch"], "compiler")
        if self._is_waiting and name.partition(".")[0] in ("torch", "gradgauge") and not is_half_imported:
            self._stop_waiting()
            from gradgauge.diagnosis.watching.intercept import watch_everything
            from gradgauge.diagnosis.watching.session import Session

            # A warning could be silenced by the script's filters, or turned into an error.
            self.session = Session(
                self._every, lambda: self._ledger, lambda text: print(text, file=sys.stderr)
            )
            watch_everything(self.session)
        return self._import(name, *args, **kwargs)

    def _stop_waiting(self) -> None:
        self._is_waiting = False
        if builtins.__import__ == self._importing:
            builtins.__import__ = self._import

    def close(self) -> None:
        self._stop_waiting()
        multiprocessing.spawn.get_preparation_data = self._prepare
        if self.session:
            self.session.close()


def run(words: list[str], is_module: bool, watch: Watch, conclude: Callable[[], int]) -> int:
    """Returns the script's exit status if that is not 0, and otherwise that of `conclude`."""
    process, plain_exit = os.getpid(), os._exit

    def ending(status: int) -> int:
        os._exit = plain_exit
        if os.getpid() != process:  # a child that the script forked has run to the script's end
            return status
        watch.close()
        verdict = conclude()
        return status or verdict

    def exit_at_once(status: int) -> NoReturn:
        plain_exit(ending(status))

    os._exit = exit_at_once
    status = _execute(words, is_module)
    if watch.session:  # as the interpreter does on its way out; either may still train
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
    status = ending(status)
    if status == -signal.SIGINT:  # so that a shell's loop ends too
        sys.stdout.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return status


def _execute(words: list[str], is_module: bool) -> int:
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    try:
        if is_module:
            sys.argv, sys.path[0] = ["-m", *words[1:]], os.getcwd()
            runpy._run_module_as_main(words[0])  # type: ignore[attr-defined]
        else:
            script = Path(words[0])
            sys.argv, sys.path[0] = words, str(script.resolve().parent)
            loader = importlib.machinery.SourceFileLoader("__main__", str(script.absolute()))
            vars(module).update(__file__=loader.path, __loader__=loader, __cached__=None)
            exec(loader.source_to_code(script.read_bytes(), loader.path), vars(module))
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return (stop.code or 0) % 256
        print(stop.code, file=sys.stderr)
        return 1
    except Unsupported as reason:  # from the script's `import torch`
        print(f"gradgauge: {reason}", file=sys.stderr)
        return 2
    except BaseException as error:
        inner = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(inner), inner)
        return -signal.SIGINT if type(error) is KeyboardInterrupt else 1
    return 0
