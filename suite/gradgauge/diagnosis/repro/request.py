"""A cell to look into, and the questions that are asked of it in workers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from gradgauge.diagnosis.repro.emit.capture import capture
from gradgauge.diagnosis.repro.emit.spec import ReproSpec
from gradgauge.errors import UsageError
from gradgauge.results import Verdict
from gradgauge.runner import jobs
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.outcome import CellOutcome
from gradgauge.runner.schedule import judge_in_worker
from gradgauge.runner.specs import BackendSpec, CaseSpec
from gradgauge.runner.worker import Refused, Returned

Result = TypeVar("Result")


class NotReproduced(Exception):
    """The script does not behave as the cell does."""


@dataclass(frozen=True)
class CellRequest:
    """`budget` is the seconds for shrinking. `tell` hears what is being done."""

    case: CaseSpec
    backend: BackendSpec
    probe: str
    isolation: Isolation
    budget: float
    tell: Callable[[str], None] = lambda doing: None

    def on(self, source: Any) -> "CellRequest":
        return replace(self, case=replace(self.case, source=source))

    @property
    def patient(self) -> Isolation:
        """For scripts, which run both sides and may have to wait for one that hangs."""
        return replace(self.isolation, timeout=3 * self.isolation.timeout + 60)

    def in_worker(self, job: Callable[[], Result]) -> Result:
        reply = self.isolation.run(self.case.source.name, job)
        if isinstance(reply, Returned):
            return reply.value
        raise UsageError(reply.message if isinstance(reply, Refused) else reply.sentence)

    def readiness(self) -> jobs.Readiness:
        return self.in_worker(partial(jobs.look_at, self.case, [self.backend]))

    def judge(self) -> CellOutcome:
        return judge_in_worker(self.isolation, self.case, self.backend, self.probe)

    def spec(self, outcome: CellOutcome) -> ReproSpec:
        """All the calls, with the variant of the backend that gave this outcome."""
        own_blocks = bool(outcome.location and outcome.location.in_own_blocks)
        cell = self.case, self.backend, self.probe
        spec = self.in_worker(
            partial(capture, *cell, outcome.other_draws, self.isolation.import_path, own_blocks)
        )
        return (
            replace(spec, time_limit=self.isolation.timeout) if outcome.verdict is Verdict.TIMEOUT else spec
        )
