"""Whether a backend that draws its own random numbers draws them from eager's distribution."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import fmean, variance

from torch import Tensor

from gradgauge.oracle.allowance import elements
from gradgauge.oracle.finding import Fault
from gradgauge.oracle.reference import Answer
from gradgauge.results import Verdict
from gradgauge.steps.call import Call
from gradgauge.steps.derivatives import Forward
from gradgauge.steps.interpreter import Variation
from gradgauge.steps.observation import Item, Observation, ValueKind

RunCall = Callable[[Variation, Call], Observation]
_Samples = dict[tuple[Item, str], list[float]]

# The seeds so far, and the standard errors that prove a fault. More seeds follow only upon a suspicion.
_STAGES = ((12, 12.0), (48, 7.0), (192, 6.0))
_SUSPICIOUS = 2.5
_AGAIN = Forward("again", " again")


def unlike_distribution(answer: Answer, run_backend: RunCall) -> Fault | None:
    """Dropout keeps the mean whatever its rate, so the change from one forward to the next counts too."""
    call = answer.call.forward_only
    if not isinstance(first := call.steps[-1], Forward):
        return None
    call = replace(call, steps=(*call.steps, replace(first, to=_AGAIN.to, suffix=_AGAIN.suffix)))
    ours: _Samples = defaultdict(list)
    theirs: _Samples = defaultdict(list)
    done = 0
    for seeds, proof in _STAGES:
        for seed in range(done, seeds):
            for samples, run in ((ours, run_backend), (theirs, answer.replay)):
                for key, value in _moments(answer, run(Variation(draws=call.seed + seed), call)):
                    samples[key].append(value)
        done = seeds
        gaps = {
            key: _gap(ours[key], theirs[key]) for key in theirs if len(ours[key]) == len(theirs[key]) == seeds
        }
        if max(gaps.values(), default=0.0) < _SUSPICIOUS:
            break
        item, moment = key = max(gaps, key=gaps.__getitem__)
        if gaps[key] > proof:
            sentence = (
                f"{item.label} has a {moment} of {fmean(ours[key]):.4g} over {seeds} seeds, "
                f"where eager's has {fmean(theirs[key]):.4g}"
            )
            return Fault(Verdict.WRONG, item, sentence)
    return None


def _moments(answer: Answer, seen: Observation) -> Iterator[tuple[tuple[Item, str], float]]:
    for item, value in seen.of_kind(ValueKind.OUTPUT).items():
        again = seen.values.get(replace(item, label=item.label + _AGAIN.suffix))
        if item in answer.random_items and isinstance(value, Tensor) and value.numel():
            values = elements(value).double()
            yield (item, "mean"), float(values.mean())
            yield (item, "mean size"), (size := float(values.abs().mean()))
            if isinstance(again, Tensor) and len(others := elements(again)) == len(values):
                yield (item, "mean change between calls"), float((others - values).abs().mean())
                # A mask that rows share keeps all of the above. The root tames the rare large change.
                change = abs(float(others.abs().mean()) - size)
                yield (item, "root change of mean size between calls"), math.sqrt(change)


def _gap(ours: list[float], theirs: list[float]) -> float:
    """The difference of the means, in standard errors."""
    if not math.isfinite(sum(theirs)):
        return 0.0
    if not math.isfinite(sum(ours)):
        return math.inf if len(set(theirs)) > 1 else 0.0
    gap = abs(fmean(ours) - fmean(theirs)) - 1e-3 * abs(fmean(theirs)) - 1e-6
    return max(gap, 0.0) / (math.sqrt((variance(ours) + variance(theirs)) / len(ours)) or math.ulp(1))
