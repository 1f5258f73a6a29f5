"""Shrinking a faulty cell until its stage and its ops can be named."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from gradgauge.base import compat
from gradgauge.diagnosis.repro.emit.spec import ReproSpec
from gradgauge.diagnosis.repro.emit.stand_in import ReproSource
from gradgauge.diagnosis.repro.minify import diagnosis
from gradgauge.diagnosis.repro.minify.candidates import CandidateRunner
from gradgauge.diagnosis.repro.minify.focus import by_own_forward, focused
from gradgauge.diagnosis.repro.minify.minifier import Minifier
from gradgauge.diagnosis.repro.narrowing import FaultyModule
from gradgauge.diagnosis.repro.request import CellRequest, NotReproduced
from gradgauge.errors import UsageError
from gradgauge.runner.outcome import CellOutcome
from gradgauge.runner.schedule import judge_in_worker
from gradgauge.runner.specs import CaseSpec


@dataclass(frozen=True)
class Cause:
    """`suspects` has the names of the ops for each line, as `file.py:N`. That of torch's own is empty."""

    spec: ReproSpec
    stage: str
    suspects: dict[str, list[str]]
    is_finished: bool

    @property
    def ops_and_lines(self) -> str:
        named = (", ".join(ops) + (f" at {line}" if line else "") for line, ops in self.suspects.items())
        return "; ".join(named) or "not found"


def find_cause(descent: Sequence[FaultyModule], *, ops_only: bool = False) -> Cause:
    """From the innermost part that a script can show it in. With `ops_only`, sizes and values stay."""
    compat.require("repro")
    whole, *parts = descent
    for part in reversed(parts):
        with suppress(NotReproduced, UsageError):  # such as an argument that cannot be written as source
            return _shrunk(part.request, part.outcome, ops_only)
    return _shrunk(whole.request, whole.outcome, ops_only)


def _shrunk(request: CellRequest, outcome: CellOutcome, ops_only: bool) -> Cause:
    candidates = CandidateRunner(request.patient)
    start = focused(candidates, request.spec(outcome), outcome)
    if start is None and outcome.other_draws:
        start = by_own_forward(candidates, request.spec(replace(outcome, other_draws=False)), outcome)
    if start is None:
        raise NotReproduced("the cell's calls do not show the fault outside the check")
    spec, symptom = start
    request.tell("shrinking")
    deadline = time.monotonic() + request.budget

    def is_real(candidate: ReproSpec) -> bool:
        """The script's own comparison cannot tell a fault from rounding or another valid subgradient."""
        if not candidates.showing(candidate := replace(candidate, recipe=spec.recipe), symptom):
            return False
        # Cutting one side of `is_compiling()` makes two programs, which differ from the first stage on.
        if diagnosis.first_faulty(candidates, candidate, symptom) != quick.recipe:
            return False
        if outcome.verdict.is_loud_fault:
            return True
        with tempfile.TemporaryDirectory(prefix="gradgauge-") as folder:
            source = ReproSource(candidate, Path(folder))
            stand_in = CaseSpec(source, seed=request.case.seed, warmup=request.case.warmup)
            return judge_in_worker(
                request.isolation, stand_in, request.backend, request.probe
            ).verdict.is_silent_fault

    # An earlier stage compiles faster, and asking the oracle only once is faster still.
    quick = replace(spec, recipe=diagnosis.first_faulty(candidates, spec, symptom))
    minifier = Minifier(candidates, symptom, quick, deadline, ops_only)
    # The oracle has no say if it misses the fault in the unshrunk stand-in too, which lacks watched calls.
    if minifier.run() is not quick and not is_real(minifier.spec) and is_real(spec):
        minifier = Minifier(
            candidates, symptom, spec, max(deadline, time.monotonic() + request.budget / 2), ops_only, is_real
        )
        minifier.run()
    plain = replace(spec.recipe, optional_setup=minifier.spec.recipe.optional_setup)
    small = candidates.showing(replace(minifier.spec, recipe=plain), symptom) or spec

    request.tell("looking for the cause")
    stage = diagnosis.first_stage(candidates, small, symptom)
    return Cause(small, stage, diagnosis.suspects(candidates, small, symptom), minifier.is_finished)
