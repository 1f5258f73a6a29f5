"""Trying drafts, each in a worker of its own."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from gradgauge.backends.recipe import Recipe
from gradgauge.repro import script
from gradgauge.repro.draft import Draft
from gradgauge.repro.literals import Unwritable
from gradgauge.repro.program import Program
from gradgauge.repro.recorder import record
from gradgauge.repro.symptoms import Difference, Symptom, differences
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.worker import Returned

Result = TypeVar("Result")

_LEAST_PATIENCE = 20.0


@dataclass
class Bench:
    """An edit can make a loop endless, so a draft gets only a few times as long as the `slowest` so far."""

    isolation: Isolation
    slowest: float = 0.0
    _seen: dict[int, list[Difference] | None] = field(default_factory=dict)

    def _run(self, job: Callable[[], Result]) -> Result | None:
        patience = max(_LEAST_PATIENCE, 4 * self.slowest) if self.slowest else self.isolation.timeout
        started = time.monotonic()
        outcome = replace(self.isolation, timeout=patience).run("a draft of the script", job)
        if not isinstance(outcome, Returned):
            return None
        self.slowest = max(self.slowest, time.monotonic() - started)
        return outcome.value

    def differences(self, draft: Draft) -> list[Difference] | None:
        """None if the script cannot run."""
        try:
            written = script.write(draft)
        except (SyntaxError, Unwritable):
            return None
        if (key := hash(written.text)) not in self._seen:
            self._seen[key] = self._run(partial(differences, written))
        return self._seen[key]

    def showing(self, draft: Draft, symptom: Symptom) -> Draft | None:
        """The draft, watching the value that shows the symptom; None if none does."""
        shown = symptom.find(self.differences(draft) or ())
        return replace(draft, watch=shown.watch) if shown else None

    def shares_state(self, draft: Draft) -> bool:
        """Whether eager differs from itself when both sides run in one process."""
        compiled = Recipe("eager", "model")
        found = self.differences(replace(draft, recipe=compiled, apart=False, adapted=False))
        return found is None or any(each.gap > 1e-6 for each in found)

    def programs(self, draft: Draft) -> list[Program]:
        return self._run(partial(record, draft)) or []
