"""Which calls run in eager, and telling the user so once."""

import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gradgauge.joint.autograd.executable import Stats
from gradgauge.joint.ir.lines import Refusal, first_line, located, refusal

_MANY_TRACES = 16
_CALLS_THAT_PAY = 4  # for each trace


@dataclass
class Fallback:
    """Decides for one function.

    Attributes:
        of_all_calls: Why no call uses a graph any more.
        of_new_calls: Why no call is traced any more.
    """

    fn: Callable[..., Any]
    stats: Stats
    calls: int = 0
    of_all_calls: Refusal | None = None
    of_new_calls: Refusal | None = None
    _attempts: deque[int] = field(default_factory=lambda: deque(maxlen=_MANY_TRACES))
    _warned: set[str] = field(default_factory=set)

    def give_up(self, why: Refusal) -> None:
        self.of_all_calls = why

    def note_trace(self, reason: str) -> None:
        remedy = "Keep a value that changes in a tensor, and use it only in tensor ops"
        if self._is_too_often():
            cause = f"it was traced {_MANY_TRACES} times in quick succession, last because {reason}"
            self.of_new_calls = refusal(cause, remedy, first_line(self.fn))
        elif self.stats.traces == _MANY_TRACES:
            self._warn(f"gradgauge has traced this {_MANY_TRACES} times, last because {reason}. {remedy}.")

    def note_refusal(self, why: Refusal) -> None:
        if self._is_too_often():
            self.of_new_calls = why
            self.of_all_calls = None if self.stats.traces else why

    def _is_too_often(self) -> bool:
        """Counts one more attempt to trace."""
        self._attempts.append(self.calls)
        calls = self._attempts[-1] - self._attempts[0]
        return len(self._attempts) == _MANY_TRACES and calls < _MANY_TRACES * _CALLS_THAT_PAY

    def note_eager_run(self, why: Refusal) -> None:
        self.stats.eager_runs += 1
        self.stats.last_refusal = f"{why.cause}{located(why.line or first_line(self.fn))}"
        self._warn(f"gradgauge runs this call in eager, because {self.stats.last_refusal}. {why.remedy}.")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, RuntimeWarning, stacklevel=5)
