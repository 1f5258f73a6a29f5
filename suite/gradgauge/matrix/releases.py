"""Pairings under a release of torch, which may be one that their case does not run under."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gradgauge.errors import UsageError
from gradgauge.results import Cell, Results, Verdict
from gradgauge.results.rows import RELEASE
from gradgauge.runner import jobs
from gradgauge.runner.schedule import Executor
from gradgauge.runner.specs import Pairing
from gradgauge.runner.worker import Outcome, Refused, Returned

_UNUSABLE = "The case cannot be imported or run under torch"


def under(release: str, pairings: Sequence[Pairing]) -> list[Pairing]:
    """With the release in their rows' identity and in their commands."""
    # Pairings that share a case go on sharing it, so that it is looked at once.
    cases = {id(p.case): replace(p.case, labels={**p.case.labels, RELEASE: release}) for p in pairings}
    return [
        replace(each, case=cases[id(each.case)], command=each.command and partial(_at, release, each.command))
        for each in pairings
    ]


def _at(release: str, command: Callable[[str], str], probe: str) -> str:
    plain = command(probe)
    return f"{plain} torch={release}" if plain.startswith("gradgauge run ") else f"{plain} --torch {release}"


@dataclass(frozen=True)
class Tolerant:
    """An executor under which an unusable case has `unavailable` cells, and does not end the run."""

    inner: Executor

    def stop(self) -> None:
        self.inner.stop()

    def run(self, title: str, job: Callable[[], Any]) -> Outcome:
        reply = self.inner.run(title, job)
        if not (isinstance(reply, Refused) and isinstance(job, partial) and job.func is jobs.look_at):
            return reply
        case, backends = job.args
        described = self.inner.run(title, partial(jobs.describe, case, case.device))
        if not isinstance(described, Returned):
            return reply
        built = self.inner.run(title, partial(jobs.why_unavailable, backends, described.value["device"]))
        if not isinstance(built, Returned):  # a backend was refused, and not the case
            return reply
        # An ImportError gives the module's path, and results get published.
        reason = re.sub(r"(?<=[\s('\"])/[^'\"()]*/(?=[^/'\"()]+/[^/'\"()]+\.(py|so))", "", reply.message)
        sentence = f"{_UNUSABLE} {described.value['torch']}. {reason}"
        return Returned(jobs.Readiness(described.value, [sentence] * len(backends)))


def is_unusable(cell: Cell) -> bool:
    return cell.verdict is Verdict.UNAVAILABLE and cell.detail.startswith(_UNUSABLE)


def unusable_cases(results: Results) -> list[str]:
    unusable = filter(is_unusable, results.cells)
    return list(dict.fromkeys(f"{cell.case_label}: {cell.detail}" for cell in unusable))


def refuse_if_nothing_ran(results: Results) -> None:
    if results.cells and all(map(is_unusable, results.cells)):
        raise UsageError(results.cells[-1].detail)
