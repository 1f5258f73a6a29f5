"""From a cell to its script."""

import subprocess
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gradgauge.diagnosis.repro.cause import find_cause
from gradgauge.diagnosis.repro.emit import script
from gradgauge.diagnosis.repro.emit.running import run_afresh
from gradgauge.diagnosis.repro.emit.spec import ERROR, ReproSpec
from gradgauge.diagnosis.repro.minify import diagnosis
from gradgauge.diagnosis.repro.minify.candidates import CandidateRunner
from gradgauge.diagnosis.repro.narrowing import Narrowing
from gradgauge.diagnosis.repro.request import CellRequest, NotReproduced
from gradgauge.diagnosis.repro.short.trying import shown
from gradgauge.diagnosis.repro.short.writing import drafts
from gradgauge.errors import UsageError
from gradgauge.probes import EAGER_PROBES
from gradgauge.results import Verdict
from gradgauge.runner.outcome import CellOutcome
from gradgauge.runner.worker import Returned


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


def reproduce(request: CellRequest, allows_faults: bool = False, full: bool = False) -> Reproducer:
    """With `allows_faults`, a faulty cell is written as a passing one, which allows what differs today.

    A fault gets the short form, unless `full` is given or that form does not show it.
    """
    case, backend, probe = request.case, request.backend, request.probe
    request.tell("judging the cell")
    readiness = request.readiness()
    if reason := readiness.unavailable[0]:
        raise UsageError(f"{backend.name} is unavailable: {reason}")
    outcome = request.judge()
    if outcome.verdict is Verdict.INCONCLUSIVE:
        raise UsageError(
            f"This cell makes no calls to write. {outcome.detail} Choose another probe or backend."
        )
    options = "".join(f", {key}={value}" for key, value in backend.options.items())
    facts = {
        "Cell": f"{case.source.name}, backend {backend.name}{options}, probe {probe}",
        "Verdict": f"{outcome.verdict}. {outcome.detail}",
        "Versions": _versions(readiness.environment),
    }
    shows_fault = outcome.verdict.is_fault and not allows_faults
    if shows_fault:
        spec, found = _of_fault(request, outcome)
        facts |= found
    else:
        spec = _of_pass(CandidateRunner(request.patient), request.spec(outcome))
        if spec.allowed:
            calls = (spec.series[series - 1].calls[call - 1] for series, call, _ in spec.allowed)
            facts["Allows what differs here"] = "; ".join(dict.fromkeys(call.label for call in calls))
    request.tell("running the script in a fresh process")
    text = script.write(spec, _header(facts, shows_fault, request.probe)).text
    if shows_fault and not full and outcome.verdict not in (Verdict.CRASH, Verdict.TIMEOUT):
        if short := _short_form(request, text, facts):
            return Reproducer(short[0], facts, short[1])
        request.tell("the short form does not show the fault, so the full one is written")
    return Reproducer(text, facts, _run_afresh(text, shows_fault, request.patient.timeout))


def _short_form(request: CellRequest, full: str, facts: Mapping[str, str]) -> tuple[str, str] | None:
    reply = request.patient.run("short form", partial(drafts, full))
    with suppress(subprocess.TimeoutExpired):
        return shown(reply.value, facts, request.patient.timeout) if isinstance(reply, Returned) else None
    return None


def _versions(environment: Mapping[str, Any]) -> str:
    where = environment.get("gpu") or environment["device"]
    return "torch {torch}, Python {python}, {system}".format(**environment) + f", {where}"


def _header(facts: Mapping[str, str], shows_fault: bool, probe: str) -> tuple[str, ...]:
    if not shows_fault:
        purpose = "Repeats all the calls of a cell beside eager PyTorch."
    elif probe not in EAGER_PROBES:
        purpose = "Shows a fault of a compiler beside eager PyTorch."
    else:
        purpose = (
            "Shows a fault of eager PyTorch. It prints the reference as `eager`, the other as `compiled`."
        )
    lines = [purpose, "Exits 1 if the two differ, and 0 if they do not.", ""]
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


def _of_fault(request: CellRequest, outcome: CellOutcome) -> tuple[ReproSpec, dict[str, str]]:
    descent = Narrowing(request, outcome).descent()
    cause = find_cause(descent)
    right = diagnosis.right_backend(request.isolation, request.case, request.backend, request.probe)
    facts = {"Submodule": descent[-1].call.path} if descent[1:] else {}
    facts["First stage that goes wrong"] = cause.stage
    facts["Op and line"] = cause.ops_and_lines
    facts["Gets this case right"] = right or "none of the backends tried"
    if not cause.is_finished:
        facts["Shrunk"] = f"only as far as {request.budget:g} s allowed"
    return cause.spec, facts


def _run_afresh(text: str, must_show: bool, timeout: float) -> str:
    try:
        run = run_afresh(text, timeout)
    except subprocess.TimeoutExpired:
        raise NotReproduced(f"in a fresh process the script did not end within {timeout:g} s") from None
    # An uncaught exception exits 1 as well, so the script must also say so.
    if run.returncode != must_show or (script.SHOWS if must_show else script.DOES_NOT_SHOW) not in run.stdout:
        last = (run.stdout if run.returncode == 2 else run.stderr or run.stdout).strip().rpartition("\n")[2]
        raise NotReproduced(f"in a fresh process the script exits {run.returncode} ({last})")
    return run.stdout
