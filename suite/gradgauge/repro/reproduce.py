"""From a cell to its script."""

import math
import os
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from gradgauge.errors import UsageError
from gradgauge.repro.emit import script
from gradgauge.repro.emit.capture import capture
from gradgauge.repro.emit.spec import ERROR, ReproSpec
from gradgauge.repro.emit.stand_in import ReproSource
from gradgauge.repro.minify import diagnosis
from gradgauge.repro.minify.candidates import CandidateRunner
from gradgauge.repro.minify.focus import by_own_forward, focused
from gradgauge.repro.minify.minifier import Minifier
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
class Reproducer:
    """A script that has been run in a fresh process.

    Attributes:
        facts: What its header says.
        printed: What it printed there.
    """

    text: str
    facts: Mapping[str, str]
    printed: str


@dataclass(frozen=True)
class ReproRequest:
    """A cell to write.

    Attributes:
        budget: The seconds for shrinking.
        allows_faults: Write a faulty cell as a passing one, whose script allows what differs today.
        tell: Hears what is being done.
    """

    case: CaseSpec
    backend: BackendSpec
    probe: str
    isolation: Isolation
    budget: float
    allows_faults: bool = False
    tell: Callable[[str], None] = lambda doing: None

    def in_worker(self, job: Callable[[], Result]) -> Result:
        reply = self.isolation.run(self.case.source.name, job)
        if isinstance(reply, Returned):
            return reply.value
        raise UsageError(reply.message if isinstance(reply, Refused) else reply.sentence)

    def spec(self, eager_draws: bool, own_blocks: bool = False) -> ReproSpec:
        cell = self.case, self.backend, self.probe
        return self.in_worker(partial(capture, *cell, eager_draws, self.isolation.import_path, own_blocks))


def reproduce(request: ReproRequest) -> Reproducer:
    case, backend, probe = request.case, request.backend, request.probe
    request.tell("judging the cell")
    readiness = request.in_worker(partial(jobs.look_at, case, [backend]))
    if reason := readiness.unavailable[0]:
        raise UsageError(f"{backend.name} is unavailable: {reason}")
    outcome = judge_in_worker(request.isolation, case, backend, probe)
    if outcome.verdict is Verdict.INCONCLUSIVE:
        raise UsageError(
            f"This cell makes no calls to write. {outcome.detail} Choose another probe or backend."
        )
    spec = request.spec(outcome.other_draws, bool(outcome.location and outcome.location.in_own_blocks))
    if outcome.verdict is Verdict.TIMEOUT:
        spec = replace(spec, time_limit=request.isolation.timeout)
    patient = replace(request.isolation, timeout=3 * request.isolation.timeout + 60)
    options = "".join(f", {key}={value}" for key, value in backend.options.items())
    facts = {
        "Cell": f"{case.source.name}, backend {backend.name}{options}, probe {probe}",
        "Verdict": f"{outcome.verdict}. {outcome.detail}",
        "Versions": _versions(readiness.environment),
    }
    shows_fault = outcome.verdict.is_fault and not request.allows_faults
    if shows_fault:
        spec, found = _of_fault(request, CandidateRunner(patient), spec, outcome)
        facts |= found
    else:
        spec = _of_pass(CandidateRunner(patient), spec)
        if spec.allowed:
            calls = (spec.series[series - 1].calls[call - 1] for series, call, _ in spec.allowed)
            facts["Allows what differs here"] = "; ".join(dict.fromkeys(call.label for call in calls))
    request.tell("running the script in a fresh process")
    text = script.write(spec, _header(facts, shows_fault)).text
    return Reproducer(text, facts, _run_afresh(text, shows_fault, patient.timeout))


def _versions(environment: Mapping[str, Any]) -> str:
    where = environment.get("gpu") or environment["device"]
    return "torch {torch}, Python {python}, {system}".format(**environment) + f", {where}"


def _header(facts: Mapping[str, str], shows_fault: bool) -> tuple[str, ...]:
    purpose = "Shows a fault of a compiler" if shows_fault else "Repeats all the calls of a cell"
    lines = [f"{purpose} beside eager PyTorch.", "Exits 1 if the two differ, and 0 if they do not.", ""]
    for title, fact in facts.items():
        printable = "".join(letter if letter.isprintable() else " " for letter in fact)
        lines += textwrap.wrap(f"{title}: {printable}", 100, subsequent_indent="    ", break_on_hyphens=False)
    return tuple(lines)


def _of_pass(candidates: CandidateRunner, spec: ReproSpec) -> ReproSpec:
    """Whatever differs here is harmless or known, so the script allows it."""
    found = candidates.differences(spec)
    if found is None:
        raise NotReproduced("the script cannot build the case from its source")
    refused = [
        {each.call for each in found if (each.series, each.key) == (n, ERROR)}
        for n in range(len(spec.series) + 1)
    ]
    numbers = [n for n, series in enumerate(spec.series, start=1) if len(refused[n]) < len(series.calls)]
    if not numbers:
        raise NotReproduced(f"every call of the script raises {found[0].nature}")
    allowed = {
        (numbers.index(each.series) + 1, each.call, each.key): float(f"{4 * each.gap:.1g}")
        for each in found
        if each.series in numbers and each.gap > script.TOLERANCE / 4
    }
    return replace(spec, series=tuple(spec.series[number - 1] for number in numbers), allowed=allowed)


def _of_fault(
    request: ReproRequest, candidates: CandidateRunner, whole: ReproSpec, outcome: CellOutcome
) -> tuple[ReproSpec, dict[str, str]]:
    start = focused(candidates, whole, outcome)
    if start is None and outcome.other_draws:
        start = by_own_forward(candidates, request.spec(eager_draws=False), outcome)
    if start is None:
        raise NotReproduced("the cell's calls do not show the fault outside the check")
    spec, symptom = start
    request.tell("shrinking")
    deadline = time.monotonic() + request.budget

    def is_real(candidate: ReproSpec) -> bool:
        """The script's own comparison cannot tell a fault from rounding or another valid subgradient."""
        if not candidates.showing(candidate := replace(candidate, recipe=spec.recipe), symptom):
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
    minifier = Minifier(candidates, symptom, quick, deadline)
    if minifier.run() is not quick and not is_real(minifier.spec):
        minifier = Minifier(
            candidates, symptom, spec, max(deadline, time.monotonic() + request.budget / 2), is_real
        )
        minifier.run()
    plain = replace(spec.recipe, optional_setup=minifier.spec.recipe.optional_setup)
    small = candidates.showing(replace(minifier.spec, recipe=plain), symptom) or spec

    request.tell("looking for the cause")
    facts = {"First stage that goes wrong": diagnosis.first_stage(candidates, small, symptom)}
    facts["Op and line"] = "; ".join(diagnosis.suspects(candidates, small, symptom)) or "not found"
    right = diagnosis.right_backend(request.isolation, request.case, request.backend, request.probe)
    facts["Gets this case right"] = right or "none of the backends tried"
    if not minifier.is_finished:
        facts["Shrunk"] = f"only as far as {request.budget:g} s allowed"
    return small, facts


def _run_afresh(text: str, must_show: bool, timeout: float) -> str:
    with tempfile.TemporaryDirectory(prefix="gradgauge-") as folder:
        (Path(folder) / "repro.py").write_text(text, encoding="utf-8")
        environment = {
            **os.environ,
            "TORCH_COMPILE_CACHE_KEY_TAG": uuid.uuid4().hex,
            "PYTHONIOENCODING": "utf-8",
        }
        try:
            run = subprocess.run(
                [sys.executable, str(Path(folder) / "repro.py")],
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=None if math.isinf(timeout) else timeout,
            )
        except subprocess.TimeoutExpired:
            raise NotReproduced(f"in a fresh process the script did not end within {timeout:g} s") from None
    # An uncaught exception exits 1 as well, so the script must also say so.
    if run.returncode != must_show or (script.SHOWS if must_show else script.DOES_NOT_SHOW) not in run.stdout:
        last = (run.stdout if run.returncode == 2 else run.stderr or run.stdout).strip().rpartition("\n")[2]
        raise NotReproduced(f"in a fresh process the script exits {run.returncode} ({last})")
    return run.stdout
