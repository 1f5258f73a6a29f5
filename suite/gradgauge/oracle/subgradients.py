"""Whether a gradient that differs from eager's is another valid subgradient.

At a kink the valid gradients are the convex hull of those just beside it. Eager is replayed at inputs
nudged in many directions, and the result must pass three tests that any point of that hull passes.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gradgauge.case.cloning import is_writable
from gradgauge.oracle.allowance import TensorComparison, elements, median_size
from gradgauge.oracle.reference import Answer
from gradgauge.steps.interpreter import Variation
from gradgauge.steps.observation import Item
from gradgauge.steps.standalone import seeded

_SCOUTS = 6
_SAMPLES = 48
_MOST_SAMPLES = 256
_MOST_COLUMNS = 1 << 18
# In float64, far enough to undo a tie that only float32's rounding made.
_NUDGE = 2.0**-21
_DRIFT = 2.0**-12


@dataclass
class _Span:
    """The range of one tensor over the nudged replays."""

    comparison: TensorComparison
    allowance: Tensor
    offends: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, comparison: TensorComparison) -> "_Span":
        allowance, eager = comparison.allowance(), comparison.eager
        low, high = (eager.to(allowance.dtype).nan_to_num(0).clone() for _ in range(2))
        return cls(comparison, allowance, comparison.error() > allowance, low, high)

    @property
    def jumps(self) -> Tensor:
        return self.high - self.low > 2 * self.allowance


def excused_by_kinks(answer: Answer, comparisons: Mapping[Item, TensorComparison]) -> dict[Item, Tensor]:
    """For each tensor, the elements that a kink explains; nothing if they form no valid subgradient."""
    spans = {item: _Span.of(comparison) for item, comparison in comparisons.items()}
    scouts = [_sample(answer, spans, index) for index in range(_SCOUTS)]
    if not any((span.offends & span.jumps).any() for span in spans.values()):
        return {}
    watched = {item: (span.offends | span.jumps).nonzero()[:_MOST_COLUMNS, 0] for item, span in spans.items()}

    def gather(tensors: Mapping[Item, Tensor]) -> Tensor:
        return torch.cat([tensors[item][columns].double().cpu() for item, columns in watched.items()])

    rows = [gather(scout) for scout in scouts]
    del scouts
    while len(rows) < _MOST_SAMPLES:
        unreached = any((span.offends & ~span.jumps).any() for span in spans.values())
        if len(rows) >= _SAMPLES and not (unreached and len(rows[0]) * _MOST_SAMPLES < 1 << 24):
            break
        rows.append(gather(_sample(answer, spans, len(rows))))

    continuous = (
        gather({item: span.jumps & (not span.comparison.is_discrete) for item, span in spans.items()}) > 0
    )
    samples = torch.stack(rows)[:, continuous]
    eager, got, allowance = (
        gather({item: pick(span) for item, span in spans.items()})[continuous]
        for pick in (lambda s: s.comparison.eager, lambda s: s.comparison.got, lambda s: s.allowance)
    )
    # The nudge moves each side a little too, which shows where eager's gradient, and its allowance, is zero.
    allowance = allowance.maximum(_DRIFT * (samples.amax(0) - samples.amin(0)))
    eager = eager.where(eager.isfinite(), samples[0])
    got = got.where(got.isfinite(), eager)  # judged below, where nothing excuses a NaN
    if continuous.any() and not _could_be_in_hull(samples, eager, got, allowance):
        return {}
    return {item: span.jumps & _near_range(span) for item, span in spans.items()}


def _sample(answer: Answer, spans: Mapping[Item, _Span], index: int) -> dict[Item, Tensor]:
    """Replay beside the inputs. Samples come in opposite pairs, so each two-sided kink shows at once."""
    everything = answer.differentiates_itself
    # The first pair leans towards the elements that the backend favoured: one of many in a tie.
    favoured = {item.leaf: span.comparison for item, span in spans.items() if index < 2}

    def nudge(leaves: dict[str, Tensor], step: float | None) -> None:
        for name, leaf in leaves.items():
            if is_writable(leaf) and (everything or leaf.requires_grad):
                values = torch.view_as_real(leaf) if leaf.is_complex() else leaf
                direction = torch.rand(values.shape, generator=seeded(name, index // 2), device="cpu") * 2 - 1
                direction = direction.to(values)
                if name in favoured and len(favoured[name].got) == values.numel():
                    lean = (favoured[name].got.abs() - favoured[name].eager.abs()).nan_to_num(0).sign()
                    direction = direction / 4 + lean.view(values.shape)
                size = values.abs().nan_to_num(0, 0, 0) + (median_size(elements(values)) or 1.0)
                values += direction * size * (step or 4 * torch.finfo(values.dtype).eps) * (-1) ** index

    is_double = all(span.comparison.eager.dtype == torch.float64 for span in spans.values())
    seen = answer.in_float64(
        Variation(adjust=lambda leaves: nudge(leaves, 2.0**-44 if is_double else _NUDGE))
    )
    seen = seen or answer.replay(Variation(adjust=lambda leaves: nudge(leaves, None)))
    sample = {}
    for item, span in spans.items():
        value, fallback = seen.values.get(item), span.comparison.eager.to(span.low.dtype).nan_to_num(0)
        values = elements(value).to(span.low.dtype) if isinstance(value, Tensor) else fallback
        sample[item] = (
            values.where(values.isfinite(), fallback) if values.shape == fallback.shape else fallback
        )
        torch.minimum(span.low, sample[item], out=span.low)
        torch.maximum(span.high, sample[item], out=span.high)
    return sample


def _near_range(span: _Span) -> Tensor:
    """An element that sums many kinks can reach further than any sample did."""
    got, margin = span.comparison.got, span.high - span.low
    return (got >= span.low - margin) & (got <= span.high + margin)


def _could_be_in_hull(samples: Tensor, eager: Tensor, got: Tensor, allowance: Tensor) -> bool:
    low, high = samples.aminmax(dim=0)
    at_low, at_high = samples - low <= allowance, high - samples <= allowance
    single = (at_low | at_high).all(0)  # elements that only one kink reaches
    within = (got >= low.minimum(eager) - allowance) & (got <= high.maximum(eager) + allowance)
    paired = single & (high - low > 2 * allowance)
    return (
        bool(within[single].all())
        and _kinks_are_weighted_once(
            at_high[:, paired], *(t[paired] for t in (low, high, eager, got, allowance))
        )
        and _lies_in_span(torch.cat([samples, eager[None]]) / allowance, got / allowance)
    )


def _kinks_are_weighted_once(
    at_high: Tensor, low: Tensor, high: Tensor, eager: Tensor, got: Tensor, allowance: Tensor
) -> bool:
    """Elements that always jump together share a kink, so each must mix its two sides in one proportion."""
    if not len(got):
        return True
    flipped = at_high[0]
    sides = at_high ^ flipped
    _, kink = torch.unique(sides, dim=1, return_inverse=True)
    slack = allowance / (high - low)

    def disagrees(values: Tensor) -> Tensor:
        weight = (values - low) / (high - low)
        weight = torch.where(flipped, 1 - weight, weight)
        start = weight.new_zeros(int(kink.max()) + 1)
        most = start.scatter_reduce(0, kink, weight - slack, "amax", include_self=False)
        least = start.scatter_reduce(0, kink, weight + slack, "amin", include_self=False)
        return (most > least)[kink]

    # A side seen only a few times does not tell one kink from another.
    telling = sides.sum(0).minimum((~sides).sum(0)) >= len(sides) // 3
    return not (disagrees(got) & ~disagrees(eager) & telling).any()


def _lies_in_span(samples: Tensor, got: Tensor) -> bool:
    """With few kinks the samples span all valid gradients. Both arguments are in units of the allowance."""
    centre = samples.mean(0)
    _, strengths, directions = torch.linalg.svd(samples - centre, full_matrices=False)
    directions = directions[strengths > len(samples) ** 0.5]
    if len(directions) > len(samples) // 3:
        return True
    offset = got - centre
    residual = offset - directions.T @ (directions @ offset)
    return bool((residual.abs() <= 4 + (samples.amax(0) - samples.amin(0)) / 100).all())
