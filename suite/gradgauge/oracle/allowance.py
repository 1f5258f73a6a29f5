"""How far each element of a tensor may lie from the reference."""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gradgauge.case.cloning import are_equal

# A result may stray this many times further than eager does under coarser rounding.
SAFETY = 3.0
# Independent rounding errors do not all come near their bounds, so many elements together get less room.
_ROOM_FOR_ALL = 1 / 3
_MANY = 32
# In half precision the elements' room is wide, so a tensor's norm and scale get allowances of their own.
_ROOM_FOR_NORM = 1.5
_FAR = 10
_LINE_SAMPLE = 64
_CHUNK = 1 << 17
_MEDIAN_SAMPLE = 1 << 14

# What is granted without a replay: shares of the element's own size, and of its tensor's median size.
# They cover the last rounding, and kernels that approximate a function in another way than eager's.
_FLOORS = {
    torch.float64: (1e-10, 1e-11),
    torch.float32: (2**-15, 2**-18),
    torch.float16: (2**-9, 2**-10),
    torch.bfloat16: (2**-7, 2**-8),
}


def elements(tensor: Tensor) -> Tensor:
    """The values as one row of real numbers."""
    if tensor._is_zerotensor():  # autograd's placeholder for zeros, which refuses to be worked on in place
        tensor = tensor.clone()
    if tensor.is_nested:
        tensor = torch.cat([part.reshape(-1) for part in tensor.unbind()])
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    tensor = tensor.resolve_conj().resolve_neg()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


def has_nan(row: Tensor) -> bool:
    """The sum settles it in one quick pass, unless there are infinities too."""
    return bool(row.is_floating_point() and row.sum().isnan() and row.isnan().any())


def has_values(row: Tensor) -> bool:
    return bool(_thinned(row).any() or row.any())


def _finite_size(values: Tensor) -> Tensor:
    return values.abs().nan_to_num_(0, 0, 0)


def _thinned(values: Tensor) -> Tensor:
    return values[:: len(values) // _MEDIAN_SAMPLE | 1]


def _median(values: Tensor) -> float:
    return float(values.median()) if len(values) else 0.0


def median_size(values: Tensor) -> float:
    sizes = _finite_size(_thinned(values).double())
    return _median(sizes[sizes > 0])


def _with_rows_and_columns(moved: Tensor, rows: int) -> Tensor:
    """A weight's gradient is noisy by whole rows and columns, so one replay shows what many would."""
    if min(rows, len(moved) // rows) < _LINE_SAMPLE:
        return moved
    matrix = moved.view(rows, -1)
    by_row = matrix[:, :: matrix.shape[1] // _LINE_SAMPLE].median(1).values
    by_column = matrix[:: rows // _LINE_SAMPLE].median(0).values
    if (overall := by_row.median()) > 0:
        torch.maximum(matrix, torch.outer(by_row / overall, by_column), out=matrix)
    return moved


@dataclass(frozen=True)
class RoundingSpread:
    """How far rounding moved each element of a tensor with this median size."""

    median: float
    moved: Tensor


@dataclass(frozen=True)
class Excess:
    """The element that comes closest to its allowance, or lies furthest beyond it.

    Attributes:
        ratio: Above 1, rounding does not explain the difference.
        count: How many elements lie beyond their allowance.
    """

    ratio: float = 0.0
    index: int = 0
    error: float = 0.0
    allowance: float = 0.0
    count: int = 0


class TensorComparison:
    """One tensor against eager's, with allowances that grow as replays show what rounding does to it."""

    def __init__(
        self,
        eager: Tensor,
        got: Tensor,
        *,
        is_gradient: bool,
        among_millions: bool = False,
        autocast: torch.dtype | None = None,
    ) -> None:
        # Among millions of elements a few always stray further, so each gets more room; all together do not.
        self._tail = 2 if among_millions else 1
        self.eager, self.got = elements(eager), elements(got)
        self._autocast, self._shape = autocast, None if eager.is_nested else eager.shape
        self.is_discrete = not self.eager.is_floating_point()
        self._is_gradient = is_gradient
        self._rows = len(eager) if eager.dim() > 1 and not eager.is_nested else 1
        self._median = 0.0 if self.is_discrete else median_size(self.eager)
        self._is_half = (
            is_gradient
            and len(self.eager) >= _MANY
            and (autocast is not None or self.eager.element_size() <= 2)
        )
        self._moved_as_a_whole: tuple[float, float] | None = None
        self._exact: Tensor | None = None
        self._spread: Tensor | None = None
        self._work = (
            torch.float64 if self.is_discrete else torch.promote_types(self.eager.dtype, torch.float32)
        )
        self._own_share = self._base = self._typical_spread = 0.0
        if not self.is_discrete:
            limits = torch.finfo(self.eager.dtype)
            self._own_share, median_share = _FLOORS.get(self.eager.dtype, (limits.eps, limits.eps))
            # Compilers may flush float32's subnormals to zero.
            underflow = 2 * limits.tiny * limits.eps if self.eager.dtype == torch.float16 else limits.tiny
            self._base = median_share * self._median + underflow

    def add_rounding(self, replayed: Tensor | None, most: float = math.inf) -> None:
        """Learn from eager's result under other rounding."""
        if replayed is None or len(values := elements(replayed)) != len(self.eager):
            return
        work = torch.promote_types(self._work, values.dtype)
        moved = (values.to(work) - self.eager.to(work)).nan_to_num_(0, 0, 0).clamp_(-most, most)
        if self._is_half:
            norm, scale = self._moved_as_a_whole or (0.0, 0.0)
            self._moved_as_a_whole = max(norm, float(moved.double().norm())), max(scale, self._scale(moved))
        moved = moved.abs_().to(self._work)
        self._widen(_with_rows_and_columns(moved, self._rows) if most == math.inf else moved)

    def thinned(self) -> tuple["TensorComparison", Callable[[Tensor | None], Tensor | None]]:
        """Some rows of a large tensor, which show its allowance too, and what picks them from a replay."""
        if (
            self._spread is not None
            or self._rows < 2 * _LINE_SAMPLE
            or self._shape is None
            or len(self.eager) < 4 * _CHUNK
        ):
            return self, lambda replayed: replayed
        eager, got = self.eager.view(self._rows, -1), self.got.view(self._rows, -1)
        lowest, highest = eager.aminmax(dim=1)
        used = ((lowest != 0) | (highest != 0)).nonzero().flatten()  # few, for an embedding
        rows = used[:: max(1, len(used) // max(_LINE_SAMPLE, _CHUNK // eager.shape[1]))]
        part = TensorComparison(
            eager[rows],
            got[rows],
            is_gradient=self._is_gradient,
            among_millions=self._tail > 1,
            autocast=self._autocast,
        )

        def pick(replayed: Tensor | None) -> Tensor | None:
            is_alike = replayed is not None and replayed.shape == self._shape
            return (
                elements(replayed).view(self._rows, -1)[rows] if replayed is not None and is_alike else None
            )

        return part, pick

    def _scale(self, difference: Tensor) -> float:
        """How much of a difference lies along eager's tensor, as a share of that."""
        eager = self.eager.double().nan_to_num(0, 0, 0)
        return abs(float(eager @ difference.double().nan_to_num(0, 0, 0))) / (
            float(eager @ eager) or math.inf
        )

    def _room_as_a_whole(self) -> tuple[float, float]:
        """For the norm of the error, and for the scale."""
        if self._moved_as_a_whole is None:
            return math.inf, math.inf
        norm, scale = self._moved_as_a_whole
        room = _ROOM_FOR_NORM * norm + float(self._floor().double().norm())
        # Along any one direction, noise in few elements is no smaller than its norm allows.
        size = float(_finite_size(self.eager).double().norm()) or math.inf
        return room, SAFETY * max(scale, norm / size / len(self.eager) ** 0.5) + torch.finfo(
            torch.bfloat16
        ).eps

    def _ratio_as_a_whole(self, excused: Tensor | None) -> float:
        for_norm, for_scale = self._room_as_a_whole()
        if for_norm == math.inf:
            return 0.0
        judged = 1 if excused is None else ~excused
        others = [self.eager] if self._exact is None else [self.eager, self._exact]
        scale = min(self._scale((self.got.double() - other) * judged) for other in others)
        return max(float((self.error() * judged).nan_to_num(0).double().norm()) / for_norm, scale / for_scale)

    def smallest_error(self) -> float:
        """The least factor, less one, by which the whole tensor could be off and lie beyond its allowance."""
        part = slice(None, None, len(self.eager) // _CHUNK | 1)
        shares = (_finite_size(self.eager[part]) / self.allowance(part)).double()
        together = float(shares.square().mean().sqrt()) / _ROOM_FOR_ALL if len(shares) >= _MANY else 0.0
        return min(1 / (max(float(shares.max()), together) or math.ulp(0) * 1e20), self._room_as_a_whole()[1])

    def is_noise(self) -> bool:
        """Whether rounding moves the tensor by as much as its own size."""
        return self._spread is not None and bool(
            _finite_size(self.eager).max() <= SAFETY * self._spread.max()
        )

    def relative_error(self) -> float:
        size = float(_finite_size(self.eager).double().norm())
        return float(self.error().double().norm()) / size if size else 0.0

    @property
    def spread(self) -> RoundingSpread | None:
        return None if self._spread is None else RoundingSpread(self._median, self._spread)

    def recall(self, spread: RoundingSpread | None) -> None:
        """Use what replays showed on a call that differed only in its cotangents, if the size is the same."""
        if (
            spread
            and spread.moved.shape == self.eager.shape
            and 1 / 2 < self._median / (spread.median or math.inf) < 2
        ):
            self._widen(spread.moved)
            self._tail *= 2  # other cotangents weigh other rows

    def _widen(self, moved: Tensor) -> None:
        self._spread = moved if self._spread is None else torch.maximum(self._spread, moved, out=moved)
        # A few replays can leave one element unmoved by luck; its neighbours speak for it.
        spread, eager = _thinned(self._spread), _thinned(self.eager)
        self._typical_spread = 0.0 if self.is_discrete else _median(spread[(spread > 0) | (eager != 0)])
        if not self.is_discrete and self.has_no_size:  # it cancelled exactly, so no element is unlike another
            self._typical_spread = float(spread.max())

    @cached_property
    def has_no_size(self) -> bool:
        """Whether eager's finite values are all zero."""
        return not (self._median or (self.eager != 0).logical_and_(self.eager.isfinite()).any())

    def add_exact(self, exact: Tensor | None) -> None:
        if exact is not None and len(values := elements(exact)) == len(self.eager):
            self._exact = values
            # A case that reads its dtype computes something else in float64, which must widen nothing.
            epsilon = 1.0 if self.is_discrete else torch.finfo(self.eager.dtype).eps
            largest = float(_finite_size(self.eager).max())
            self.add_rounding(exact, most=max(epsilon**0.5 * largest, min(4 * epsilon, largest)))

    def _floor(self, part: slice = slice(None)) -> Tensor:
        return _finite_size(self.eager[part].to(self._work)).mul_(self._own_share).add_(self._base)

    def far_beyond_floor(self) -> Tensor:
        """The elements that are off by far more than well-conditioned rounding."""
        return self.error() > _FAR * self._floor()

    def is_suspect(self) -> bool:
        """Whether it is that far off under a wide allowance, and is neither half precision nor mere noise."""
        is_signal = self._median > SAFETY * self._typical_spread
        is_wide = self._typical_spread > 2 * self._own_share * self._median
        if self.eager.element_size() <= 2 or not (is_signal and is_wide):
            return False
        return bool(self.far_beyond_floor().any())

    def allowance(self, part: slice = slice(None)) -> Tensor:
        allowance = self._floor(part)
        if self._spread is not None:
            if self.is_discrete:
                return allowance.masked_fill_(self._spread[part] > 0, math.inf)
            room = SAFETY * self._tail
            allowance.add_(self._spread[part], alpha=room).add_(room * self._typical_spread)
        if self._autocast and not self.is_discrete:
            # A value cast up from half precision may lie one step of that away, whatever replays show.
            eager = self.eager[part]
            step = _finite_size(eager.to(self._work)).mul_(torch.finfo(self._autocast).eps)
            torch.maximum(allowance, step.mul_(eager.to(self._autocast) == eager), out=allowance)
        return allowance

    def error(self, part: slice = slice(None)) -> Tensor:
        """Each element's distance from eager, or how much further from float64 it is than eager, if less."""
        got, eager = self.got[part], self.eager[part]
        error = self._distance(got, eager)
        if self._exact is not None:
            exact = self._exact[part]
            head_start = 0 if self.is_discrete else self._distance(eager, exact).nan_to_num_(0, 0)
            error = torch.minimum(error, (self._distance(got, exact) - head_start).clamp_(min=0))
        if self._is_gradient and not error.sum().isfinite():
            error.masked_fill_(eager.isnan(), 0)  # eager has no answer there
        if self._exact is not None and not eager.sum().isfinite():  # eager overflowed, and a backend need not
            error.masked_fill_(eager.isinf() & self._exact[part].isfinite() & got.isfinite(), 0)
        return error

    def _distance(self, got: Tensor, wanted: Tensor) -> Tensor:
        if self.is_discrete:
            return (got != wanted) * (got.double() - wanted.double()).abs().clamp(min=1)
        work = torch.promote_types(self._work, wanted.dtype)
        distance = (got.to(work) - wanted.to(work)).abs_().to(self._work)
        if not distance.sum().isfinite():
            same = (got == wanted) | (got.isnan() & wanted.isnan())
            distance.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)
        return distance

    def rejects(self, other: Tensor) -> bool:
        """Whether another tensor of this size would lie beyond the allowance."""
        comparison = copy(self)
        comparison.got = elements(other)
        return len(comparison.got) == len(self.eager) and comparison.excess().ratio > 1

    def excess(self, excused: Tensor | None = None) -> Excess:
        if excused is None and are_equal(self.eager, self.got):
            return Excess(allowance=float(self.allowance(slice(1))))
        worst, count, squares = Excess(), 0, 0.0
        for start in range(0, len(self.eager), _CHUNK):
            part = slice(start, start + _CHUNK)
            error, allowance = self.error(part), self.allowance(part)
            if excused is not None:
                error.masked_fill_(excused[part], 0)
            ratios = (error / allowance).nan_to_num_(0, math.inf)
            squares += float(ratios @ ratios)
            if (highest := float(ratios.max())) > worst.ratio or start == 0:
                index = int(ratios.argmax())
                worst = Excess(highest, start + index, float(error[index]), float(allowance[index]))
            count += int((ratios > 1).sum()) if highest > 1 else 0
        together = math.sqrt(squares / len(self.eager)) / _ROOM_FOR_ALL if len(self.eager) >= _MANY else 0.0
        together *= 1 if self._spread is None else self._tail
        together = max(together, self._ratio_as_a_whole(excused))
        if not count and together > worst.ratio:
            return Excess(together, worst.index, worst.error, worst.error / together)
        return Excess(worst.ratio, worst.index, worst.error, worst.allowance, count)
