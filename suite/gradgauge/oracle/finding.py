"""The outcome of judging one call, and its sentence."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gradgauge.oracle.allowance import Excess, TensorComparison
from gradgauge.results import TensorError, Verdict
from gradgauge.steps.observation import Item, ValueKind


@dataclass(frozen=True)
class Fault:
    """`values` are all the items whose values differ, of which the sentence names `item`.

    `is_torchs` says that one of torch's own ops is to blame, in a way that is known.
    """

    verdict: Verdict
    item: Item
    sentence: str
    values: tuple[Item, ...] = ()
    is_torchs: bool = False


@dataclass
class Finding:
    """What one call showed.

    Attributes:
        gradients: How many gradients with a usable reference were compared.
        other_draws: The backend drew its own random numbers, so it was held against its own forward.
        suspects: Gradients that passed only because rounding moves them a great deal.
    """

    fault: Fault | None = None
    tensors: list[TensorError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gradients: int = 0
    other_draws: bool = False
    suspects: list[Item] = field(default_factory=list)


def difference(
    item: Item,
    like: Tensor,
    comparison: TensorComparison,
    excess: Excess,
    is_missing: bool = False,
    is_extra: bool = False,
) -> Fault:
    """Say how a tensor differs. `like` gives its shape. `is_extra` means that eager gives None."""
    got, eager = comparison.got, comparison.eager
    is_for_leaf = item.kind is ValueKind.GRADIENT and item.leaf is not None
    if is_for_leaf and not got.any():
        size = float(eager.double().abs().nan_to_num(0, math.inf).max())
        state = "is missing" if is_missing else "is all zeros"
        return Fault(Verdict.DROPPED, item, f"{item.label} {state}, where eager's reaches {size:.4g}")
    if is_for_leaf and is_extra:
        size = float(got.double().abs().max())
        return Fault(Verdict.SPURIOUS, item, f"{item.label} reaches {size:.4g}, where eager has none")

    width = 2 if like.is_complex() else 1
    first = excess.index // width * width
    position = (
        [int(index) for index in np.unravel_index(first // width, tuple(like.shape))] if like.dim() else []
    )
    where = f" at {position}" if position else ""
    digits = 12 if eager.dtype == torch.float64 else 6
    mine, theirs = (_number(values[first : first + width], digits) for values in (got, eager))
    share = (
        f"; {excess.count:,} of {len(got):,} values are beyond rounding"
        if 0 < excess.count < len(got)
        else ""
    )
    return Fault(
        Verdict.WRONG,
        item,
        f"{item.label} {_how_far(comparison)}: {mine}{where}, where eager has {theirs}{share}",
    )


def _number(parts: Tensor, digits: int) -> str:
    values = parts.tolist()
    value = complex(*values) if len(values) == 2 else values[0]
    return str(value) if isinstance(value, int) else f"{value:.{digits}g}"


def _how_far(comparison: TensorComparison) -> str:
    error = comparison.error().double()
    size = comparison.eager.double().nan_to_num(0, 0, 0).abs()
    if comparison.is_discrete or not error.isfinite().all() or not size.any():
        return "differs"
    scale = size.max()  # keeps the squares in range
    return f"is off by {100 * float((error / scale).norm() / (size / scale).norm()):.3g}%"
