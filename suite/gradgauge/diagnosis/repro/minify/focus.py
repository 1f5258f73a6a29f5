"""From all of a cell's calls to those that lead up to its fault, and the value that shows it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradgauge.diagnosis.repro.emit.spec import ERROR, FailingValue, ReproSpec, ValueKey
from gradgauge.diagnosis.repro.minify.candidates import CandidateRunner
from gradgauge.diagnosis.repro.minify.symptoms import Difference, Symptom
from gradgauge.results import Verdict
from gradgauge.runner.outcome import CellOutcome
from gradgauge.steps.derivatives import Step
from gradgauge.steps.spelling import Spelling, indented

_SLOPE = ("gradient", "the forward's slope over the gradient's")
_LEAST_SLOPE_GAP = 0.01  # finite differences are no more exact


class _SlopeRatio(Step):
    """Only ever printed: it holds the gradient against differences of the forward."""

    def source(self, spelling: Spelling) -> list[str]:
        forward = indented([*spelling.derived, f"return run({spelling.arguments})"])
        return ["def forward():", *forward, f"seen[{_SLOPE!r}] = slope_ratio(forward, wrt)"]


def _up_to_the_fault(whole: ReproSpec, outcome: CellOutcome, key: ValueKey) -> Iterator[ReproSpec]:
    """A process that died or hung did not say where, so each series is then tried whole."""
    location = outcome.location
    for series in [whole.series[location.series]] if location else whole.series:
        calls = series.calls[: location.call + 1] if location else series.calls
        yield replace(whole, series=(series,), failing=FailingValue(key, 0)).with_calls(list(calls))


def focused(
    candidates: CandidateRunner, whole: ReproSpec, outcome: CellOutcome
) -> tuple[ReproSpec, Symptom] | None:
    location = outcome.location
    for spec in _up_to_the_fault(whole, outcome, (location.kind, location.label) if location else ERROR):
        found = candidates.differences(spec) or []
        if shown := _showing(found, outcome):
            symptom = Symptom.of(shown, found)
            is_another_draw = outcome.other_draws and not symptom.outputs_agree and not shown.is_in_output
            if not (is_another_draw and outcome.verdict is Verdict.WRONG):
                return replace(spec, failing=shown.failing), symptom
    return None


def by_own_forward(
    candidates: CandidateRunner, whole: ReproSpec, outcome: CellOutcome
) -> tuple[ReproSpec, Symptom] | None:
    """For a backend that goes wrong only with its own random numbers, where eager's values say nothing."""
    for spec in _up_to_the_fault(whole, outcome, _SLOPE):
        *earlier, last = spec.calls
        spec = spec.with_calls([*earlier, replace(last, label="slopes", steps=(_SlopeRatio(),))])
        for shown in candidates.differences(spec) or ():
            if shown.key == _SLOPE and shown.gap > _LEAST_SLOPE_GAP:
                return replace(spec, failing=shown.failing), Symptom(shown.nature, _LEAST_SLOPE_GAP, False)
    return None


def _showing(found: Sequence[Difference], outcome: CellOutcome) -> Difference | None:
    """The difference that the judge saw."""
    by_key, location = {each.key: each for each in found}, outcome.location
    if location is None or location.kind == "error":
        # A script calls the death of a process `Crash`, and a hang `Timeout`.
        error, kind = by_key.get(ERROR), location.label if location else outcome.verdict.value.title()
        return error if error and error.nature.startswith(kind) else None
    flag = by_key.get(("requires_grad", location.label)) if outcome.verdict is not Verdict.WRONG else None
    # The script names an argument by its position once the call has changed it.
    states = (each for each in found if each.key[0] == location.kind == "state")
    return (
        flag
        or by_key.get((location.kind, location.label))
        or max(states, key=lambda each: each.gap, default=None)
    )
