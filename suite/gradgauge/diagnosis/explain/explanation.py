"""Looking for a fault's place, and trying the remedies."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from gradgauge.base import compat
from gradgauge.diagnosis.explain import remedies
from gradgauge.diagnosis.explain.remedies import Remedy
from gradgauge.diagnosis.explain.script_lines import script_lines
from gradgauge.diagnosis.repro.cause import find_cause
from gradgauge.diagnosis.repro.narrowing import FaultyModule, Narrowing
from gradgauge.diagnosis.repro.request import CellRequest, NotReproduced
from gradgauge.errors import UsageError
from gradgauge.results import Verdict
from gradgauge.results.rows import BASELINE
from gradgauge.runner import jobs
from gradgauge.runner.catalog.sources import FileSource
from gradgauge.runner.locks import timing_turn

_TIMING_SECONDS = 1.0
# A fault often needs one of these only to pass a gradient on.
_ARITHMETIC = ("add", "sub", "mul", "div", "sum", "clone")


@dataclass(frozen=True)
class TriedRemedy:
    """`speedup` is against eager. It is None for a remedy that is not right, or that could not be timed."""

    title: str
    code: str
    verdict: Verdict
    speedup: float | None = None
    detail: str = ""


@dataclass
class Explanation:
    """The document of `explain --json`. What was not found is None.

    Attributes:
        on_any_model: The backend has this fault on the control model too, so no part of this one is to blame.
        ops: All the ops that the fault needs, by line. `line` and `op` are the most telling.
        remedies: Those that passed the probe on the whole model, the fastest first.
    """

    verdict: Verdict
    detail: str
    on_any_model: bool = False
    module: str | None = None
    line: str | None = None
    op: str | None = None
    stage: str | None = None
    ops: dict[str, list[str]] = field(default_factory=dict)
    remedies: list[TriedRemedy] = field(default_factory=list)
    rejected: list[TriedRemedy] = field(default_factory=list)


def explain(request: CellRequest) -> Explanation:
    request.tell("judging the cell")
    readiness = request.readiness()
    if reason := readiness.unavailable[0]:
        return Explanation(Verdict.UNAVAILABLE, reason)
    outcome = request.judge()
    found = Explanation(outcome.verdict, outcome.detail)
    if not outcome.verdict.is_fault:
        return found
    narrowing = Narrowing(request, outcome)
    descent = narrowing.descent()
    found.on_any_model = narrowing.is_on_any_model
    _locate(found, descent)
    if request.backend.name != BASELINE:
        tried = _try_remedies(descent, found.on_any_model, readiness.environment["device"])
        found.rejected = [each for each in tried if each.verdict is not Verdict.OK]
        right = (each for each in tried if each.verdict is Verdict.OK)
        found.remedies = sorted(right, key=lambda each: -(each.speedup or 0))
    source = request.case.source
    return _moved(found, script_lines(source.path)) if isinstance(source, FileSource) else found


def _moved(found: Explanation, move: Callable[[str], str]) -> Explanation:
    def moved(tried: Sequence[TriedRemedy]) -> list[TriedRemedy]:
        return [replace(x, title=move(x.title), code=move(x.code), detail=move(x.detail)) for x in tried]

    return replace(
        found,
        detail=move(found.detail),
        line=found.line and move(found.line),
        ops={move(line): ops for line, ops in found.ops.items()},
        remedies=moved(found.remedies),
        rejected=moved(found.rejected),
    )


def _locate(found: Explanation, descent: Sequence[FaultyModule]) -> None:
    innermost, suspects = descent[-1].call, {}
    if reason := compat.turned_off("repro"):
        found.detail += f" {reason}"
    if found.on_any_model:  # only the stage is wanted, so nothing need be shrunk
        descent = [replace(part, request=replace(part.request, budget=0)) for part in descent]
    with suppress(NotReproduced, UsageError):
        cause = find_cause(descent, ops_only=True)
        found.stage, suspects = cause.stage, cause.suspects
    if found.on_any_model:
        return
    for line, ops in suspects.items():  # one of torch's own layers is known by the line that calls it
        found.ops.setdefault(line or innermost.line, []).extend(ops)
    places = [(line or None, op) for line, ops in found.ops.items() for op in ops]
    found.line, found.op = min(places, key=lambda place: place[1] in _ARITHMETIC, default=(None, None))
    found.module = innermost.name if innermost.kind else None


def _try_remedies(descent: Sequence[FaultyModule], on_any_model: bool, device: str) -> list[TriedRemedy]:
    whole, innermost, tried = descent[0].request, descent[-1].request, []
    calls = [part.call for part in descent]
    for remedy in () if on_any_model else remedies.leaving_uncompiled(whole.backend, calls):
        tried.append(_tried(remedy, [whole], device))
        if tried[-1].verdict is Verdict.OK:
            break
    # The submodule alone is quick to compile, and turns most remedies down.
    cells = [innermost, whole] if descent[1:] else [whole]
    return tried + [
        _tried(x, cells, device) for x in remedies.other_ways(whole.backend, whole.probe, calls[0])
    ]


def _tried(remedy: Remedy, cells: Sequence[CellRequest], device: str) -> TriedRemedy:
    whole = cells[-1]
    whole.tell(f"trying a remedy: {remedy.title}")
    outcomes = (replace(cell, backend=remedy.as_backend).judge() for cell in cells)
    failed, speedup = next((each for each in outcomes if each.verdict is not Verdict.OK), None), None
    verdict = failed.verdict if failed else Verdict.OK
    if verdict is Verdict.OK:
        with timing_turn(device), suppress(UsageError):
            job = partial(jobs.time_step, whole.case, remedy.as_backend, _TIMING_SECONDS, 1, 0.0)
            speedup = whole.in_worker(job)[0]["speedup"]
    return TriedRemedy(remedy.title, remedy.code(), verdict, speedup, failed.detail if failed else "")
