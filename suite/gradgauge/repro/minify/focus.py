"""From all of a cell's calls to those that lead up to its fault, and the value that shows it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradgauge.repro.emit.spec import FailingValue, Move, ReproSpec
from gradgauge.repro.minify.candidates import CandidateRunner
from gradgauge.repro.minify.symptoms import Difference, Symptom
from gradgauge.results import Verdict
from gradgauge.runner.outcome import CellOutcome

_SLOPE = "the forward's slope over the gradient's"
_LEAST_SLOPE_GAP = 0.01  # finite differences are no more exact


def _up_to_the_fault(whole: ReproSpec, outcome: CellOutcome, label: str) -> Iterator[ReproSpec]:
    """A process that died or hung did not say where, so each series is then tried whole."""
    location = outcome.location
    for series in [whole.series[location.series]] if location else whole.series:
        steps = series.steps[: location.call + 1] if location else series.steps
        yield replace(whole, series=(series,), failing=FailingValue(label, 0)).with_steps(list(steps))


def focused(
    candidates: CandidateRunner, whole: ReproSpec, outcome: CellOutcome
) -> tuple[ReproSpec, Symptom] | None:
    label = (outcome.location.label if outcome.location else None) or "error"
    for spec in _up_to_the_fault(whole, outcome, label):
        found = candidates.differences(spec) or []
        if shown := _named(found, label, outcome):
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
        *earlier, last = spec.steps
        spec = spec.with_steps([*earlier, replace(last, label="slopes", moves=(Move("slope", what=_SLOPE),))])
        for shown in candidates.differences(spec) or ():
            if shown.name == _SLOPE and shown.gap > _LEAST_SLOPE_GAP:
                return replace(spec, failing=shown.failing), Symptom(shown.nature, _LEAST_SLOPE_GAP, False)
    return None


def _named(found: Sequence[Difference], label: str, outcome: CellOutcome) -> Difference | None:
    by_name = {each.name: each for each in found}
    if label == "error":
        error = by_name.get(label)
        kind = error.nature.partition(":")[0] if error else ""
        return error if kind in outcome.detail or kind.lower() == outcome.verdict.value else None
    flag = by_name.get(f"{label}.requires_grad") if outcome.verdict is not Verdict.WRONG else None
    # The script names an argument by its position once the call has changed it.
    states = (each for each in found if each.nature.startswith("state") and label.endswith(" after the call"))
    return flag or by_name.get(label) or max(states, key=lambda each: each.gap, default=None)
