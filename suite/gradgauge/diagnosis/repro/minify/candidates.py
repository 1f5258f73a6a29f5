"""Trying candidate reproducers, each in a worker of its own."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from gradgauge.backends.recipe import Recipe
from gradgauge.diagnosis.repro.emit import script
from gradgauge.diagnosis.repro.emit.spec import ReproSpec
from gradgauge.diagnosis.repro.minify.op_list import OpList
from gradgauge.diagnosis.repro.minify.recorder import record
from gradgauge.diagnosis.repro.minify.symptoms import Difference, Symptom, differences
from gradgauge.diagnosis.repro.source.literals import Unwritable
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.worker import Returned

Result = TypeVar("Result")

_LEAST_PATIENCE = 20.0


@dataclass
class CandidateRunner:
    """An edit can make a loop endless, so a spec gets only a few times as long as the `slowest` so far."""

    isolation: Isolation
    slowest: float = 0.0
    _seen: dict[int, list[Difference] | None] = field(default_factory=dict)

    def _run(self, job: Callable[[], Result]) -> Result | None:
        patience = max(_LEAST_PATIENCE, 4 * self.slowest) if self.slowest else self.isolation.timeout
        started = time.monotonic()
        outcome = replace(self.isolation, timeout=patience).run("a candidate script", job)
        if not isinstance(outcome, Returned):
            return None
        self.slowest = max(self.slowest, time.monotonic() - started)
        return outcome.value

    def differences(self, spec: ReproSpec) -> list[Difference] | None:
        """None if the script cannot run."""
        try:
            written = script.write(spec)
        except (SyntaxError, Unwritable):
            return None
        if (key := hash(written.text)) not in self._seen:
            self._seen[key] = self._run(partial(differences, written))
        return self._seen[key]

    def showing(self, spec: ReproSpec, symptom: Symptom) -> ReproSpec | None:
        """The spec, watching the value that shows the symptom; None if none does."""
        shown = symptom.find(self.differences(spec) or ())
        return replace(spec, failing=shown.failing) if shown else None

    def shares_state(self, spec: ReproSpec) -> bool:
        """Whether eager differs from itself when both sides run in one process."""
        compiled = Recipe("eager", "model")
        found = self.differences(replace(spec, recipe=compiled, apart=False, adapted=False))
        return found is None or any(each.gap > 1e-6 for each in found)

    def programs(self, spec: ReproSpec) -> list[OpList]:
        return self._run(partial(record, spec)) or []
