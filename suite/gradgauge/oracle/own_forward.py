"""Judging a backend that draws other random numbers than eager.

Under a fixed seed its forward is an ordinary function, whose slope its gradient must match. The same
test on eager shows where that need not hold (a straight-through estimator) and how exact it can be.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from gradgauge.case.model_copy import preserved
from gradgauge.oracle.allowance import elements
from gradgauge.oracle.basis import Basis
from gradgauge.oracle.distribution import RunCall, unlike_distribution
from gradgauge.oracle.finding import Fault, Finding
from gradgauge.oracle.reference import Answer
from gradgauge.results import Verdict
from gradgauge.steps.call import Call
from gradgauge.steps.derivatives import FORWARD_AND_GRAD, Forward
from gradgauge.steps.frame import Cotangents
from gradgauge.steps.interpreter import Interpreter, Variation
from gradgauge.steps.observation import Item, Observation, ValueKind
from gradgauge.steps.standalone import seeded

_MOST_GROUPS = 4
_LARGE = 1 << 20
_MARGIN = 6.0
_FEW = 32
_ROUNDING, _HALF_ROUNDING = 1e-5, 1e-2


def draws_differ(answer: Answer, seen: Observation) -> bool:
    """Whether a difference comes from another draw, and not from the same draw computed wrongly.

    With the same draw, the outputs lie much nearer to eager's than eager's own do under another seed.
    """
    drew_alike = seen.generator_state == answer.seen.generator_state
    redrawn = answer.replay(Variation(draws=answer.call.seed + 1))

    def gaps(kind: ValueKind) -> list[tuple[Tensor, float, float]]:
        random = (x for x in answer.seen.of_kind(kind).items() if x[0] in answer.random_items)
        return [
            (eager, *(_gap(other.values.get(item), eager) for other in (seen, redrawn)))  # type: ignore[misc]
            for item, eager in random
            if isinstance(eager, Tensor)
        ]

    outputs = gaps(ValueKind.OUTPUT)
    if any(got == math.inf or got > again / (4 if drew_alike else 100) for _, got, again in outputs):
        return True
    if not any(again for _, _, again in outputs):
        return not drew_alike
    # A loss is one number, which another draw can bring near eager's by chance. Its gradients are many.
    rounding = 0 if not drew_alike else _HALF_ROUNDING if answer.call.autocast else _ROUNDING
    is_off = any(got > rounding * float(elements(eager).double().norm()) for eager, got, _ in outputs)
    if is_off and sum(eager.numel() for eager, _, _ in outputs) < _FEW:
        are_far = [got > again / 4 for _, got, again in gaps(ValueKind.GRADIENT) if again]
        return 2 * sum(are_far) > len(are_far)
    return False


def _gap(value: object, eager: Tensor) -> float:
    if not isinstance(value, Tensor) or value.shape != eager.shape:
        return math.inf
    return float((elements(value).double() - elements(eager).double()).nan_to_num(0, 1e100, 1e100).norm())


def check(
    answer: Answer, seen: Observation, backend: Interpreter, finding: Finding, basis: Basis
) -> Fault | None:
    def run_backend(variation: Variation, call: Call) -> Observation:
        with preserved(backend.state()), backend.model_copy.rewinding():
            return backend.run(call, variation)

    for item, eager in answer.seen.of_kind(ValueKind.GRADIENT).items():
        if eager is not None and seen.values.get(item) is None and elements(eager).any():
            return Fault(Verdict.DROPPED, item, f"{item.label} is missing, where eager has one")
    # These take many calls, so they run when a state is new, and once more when executors have settled.
    visit = 0 if seen.stepped else next(answer.visits)  # after a step, the backend has left eager's weights
    if visit == 1 and (fault := unlike_distribution(answer, run_backend)):
        return fault
    if visit in (1, 3) and answer.call.is_first_order:
        with _finite_outputs_only(backend.cotangents, answer.seen, seen) as weights:
            return _unlike_slope(answer, run_backend, weights, finding, basis)
    return None


@contextmanager
def _finite_outputs_only(shared: Cotangents, *sides: Observation) -> Iterator[Cotangents]:
    """An infinite output has no slope, but a cotangent on it would still add to the gradient."""
    before = dict(shared)
    for (variable, name), weights in before.items():
        for value in (side.values.get(Item(ValueKind.OUTPUT, name)) for side in sides):
            if isinstance(value, Tensor) and value.layout == torch.strided and value.shape == weights.shape:
                shared[variable, name] = shared[variable, name] * value.isfinite().to(weights.device)
    try:
        yield shared
    finally:
        shared.update(before)


def _weighted_sum(seen: Observation, cotangents: Cotangents) -> tuple[float, float]:
    """What `FORWARD_AND_GRAD` differentiates, and how far rounding may move it."""
    total = rounding = 0.0
    for name in seen.differentiable:
        result = seen.values[Item(ValueKind.OUTPUT, name)]
        weights = cotangents[Forward().to, name].to(result.device, result.dtype)
        terms = (elements(result).double() * elements(weights).double()).nan_to_num(0, 0, 0)
        total += float(terms.sum())
        rounding += float(terms.norm()) * torch.finfo(result.dtype).eps
    return total, rounding


@dataclass(frozen=True)
class _Slope:
    """Along one direction: what the gradient claims, what the forward shows, and how surely."""

    item: Item
    claimed: float
    measured: float
    doubt: float
    scale: float

    @property
    def gap(self) -> float:
        return abs(self.claimed - self.measured)


def _slopes(run: RunCall, call: Call, cotangents: Cotangents, aims: dict[Item, Tensor]) -> Iterator[_Slope]:
    seen = run(Variation(), call)
    items = list(aims)
    count = 1 if sum(aim.numel() for aim in aims.values()) > _LARGE else min(len(items), _MOST_GROUPS)
    for group in (items[start::count] for start in range(count)):
        found = {item: seen.values.get(item) for item in group}
        gradients = {
            item: torch.zeros_like(aims[item]) if g is None else g.to_dense() for item, g in found.items()
        }
        # Along the gradient a wrong scale or mask shows most; along eager's, one that is missing.
        for towards in (gradients, aims):
            yield _slope(run, call, cotangents, gradients, {item: towards[item] for item in group})


def _slope(
    run: RunCall,
    call: Call,
    cotangents: Cotangents,
    gradients: dict[Item, Tensor],
    towards: dict[Item, Tensor],
) -> _Slope:
    epsilon = max(torch.finfo(gradient.dtype).eps for gradient in gradients.values())
    steps: dict[Item, Tensor] = {}

    def shift(leaves: dict[str, Tensor], distance: float) -> None:
        for item, toward in towards.items():
            leaf = leaves[item.leaf or ""]
            if item not in steps:
                weights = 0.5 + torch.rand(leaf.shape, generator=seeded(item.leaf), device="cpu").to(
                    leaf.device
                )
                size = float(leaf.abs().nan_to_num(0, 0, 0).mean()) or 0.1
                steps[item] = (toward.nan_to_num(0, 0, 0).sgn() * weights * size).to(leaf.dtype)
            leaf += distance * steps[item]

    estimates, rounding = [], 0.0
    distances = [epsilon ** (1 / 3) / shrink for shrink in (2, 8)]
    for distance in distances:
        forward = replace(call, steps=(Forward(),))
        ends = [run(Variation(adjust=partial(shift, distance=way * distance)), forward) for way in (1, -1)]
        if any(end.error for end in ends):
            return _Slope(next(iter(gradients)), 0.0, 0.0, math.inf, 0.0)
        (ahead, noise), (behind, _) = (_weighted_sum(end, cotangents) for end in ends)
        estimates.append((ahead - behind) / (2 * distance))
        rounding = noise / distance
    terms = {
        item: elements(gradients[item]).double() * elements(step).double() for item, step in steps.items()
    }
    claimed = sum(float(term.sum()) for term in terms.values())
    doubt = abs(estimates[0] - estimates[1]) + rounding + 8 * epsilon * abs(estimates[1])
    scale = max(sum(float(term.abs().sum()) for term in terms.values()), abs(estimates[1]))
    return _Slope(
        max(terms, key=lambda item: float(terms[item].abs().sum())), claimed, estimates[1], doubt, scale
    )


def _unlike_slope(
    answer: Answer, run_backend: RunCall, weights: Cotangents, finding: Finding, basis: Basis
) -> Fault | None:
    plain = replace(answer.call, steps=FORWARD_AND_GRAD)
    aims = {
        item: gradient.to_dense()
        for item, gradient in answer.replay(Variation(), plain).of_kind(ValueKind.GRADIENT).items()
        if gradient is not None and elements(gradient).isfinite().all()
    }
    if not aims:
        return None
    for theirs, ours in zip(
        _slopes(answer.replay, plain, weights, aims), _slopes(run_backend, plain, weights, aims), strict=True
    ):
        inherent = (theirs.gap + theirs.doubt) / theirs.scale if theirs.scale else math.inf
        if not (inherent < 1 / (2 * _MARGIN) and math.isfinite(ours.doubt)):
            continue
        finding.gradients += 1
        if ours.scale:
            room = _MARGIN * (ours.doubt / ours.scale + inherent)
            basis.add(
                ours.item.leaf or "",
                room,
                "it is held only to the slope of a random forward",
                answer.call.autocast,
            )
        if not ours.gap <= _MARGIN * (ours.doubt + inherent * ours.scale):
            return Fault(
                Verdict.WRONG,
                ours.item,
                f"{ours.item.label} contradicts the backend's own forward under a fixed seed: "
                f"it gives a slope of {ours.claimed:.4g}, where the forward has {ours.measured:.4g}",
            )
    return None
