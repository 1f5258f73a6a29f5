"""Whether a program's results are another's, as far as rounding can tell."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects.generators import same_draws
from gradgauge.base.objects.pytree import is_inexact
from gradgauge.base.util.devices import full_float32, rounds_to_tf32
from gradgauge.engines import Engine
from gradgauge.engines.symbols import Sizes
from gradgauge.joint.ir.program import Instruction, Program, find_op

_SHAKEN_RUNS = 8
_SHAKE = 2  # units in the last place
_MARGIN = 4
_SMALLEST_NORM = 1e-10
_ENGINE_DIGITS, _ENGINE_DIGITS_IN_TF32 = 0.45, 0.3


def generators(tensors: Iterable[Tensor]) -> list[torch.Generator]:
    gpus = {tensor.device.index for tensor in tensors if tensor.is_cuda}
    return [torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)]


def shaken(shaker: torch.Generator | None, value: Any) -> Any:
    """A tensor that is moved by about its rounding error. Anything else stays as it is."""
    if shaker is None or not isinstance(value, Tensor) or not is_inexact(value):
        return value
    signs = torch.randint(-1, 2, value.shape, generator=shaker, device="cpu").to(value)
    return value.clone().mul_(1 + signs * _SHAKE * torch.finfo(value.dtype).eps)


def _wide(tensor: Tensor) -> Tensor:
    wide = tensor.detach().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)
    return wide.resolve_conj()


def _distance(this: Tensor, that: Tensor) -> float:
    """Infinite unless both have their NaNs and infinities in the same places."""
    this, that = _wide(this), _wide(that)
    same = (this == that) | (this.isnan() & that.isnan())
    return float(
        torch.linalg.vector_norm((this - that).masked_fill(same, 0)).nan_to_num(torch.inf, torch.inf)
    )


def _is_plainly_within(this: Tensor, that: Tensor, share: float) -> bool:
    """Spares large tensors their copies in float64, unless a square may have overflowed or underflowed."""
    if this.dtype != torch.float32 or this.device != that.device:
        return False
    size, distance = (float(torch.linalg.vector_norm(x)) for x in (this, this - that.detach()))
    return _SMALLEST_NORM < size < torch.inf and distance <= share * size


def _rounds_to_tf32(step: Instruction) -> bool:
    return rounds_to_tf32(compat.schema(find_op(step.op)).name)


def _size(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(_wide(tensor).nan_to_num(0, 0, 0)))


@dataclass(frozen=True)
class Replay:
    """A program and its inputs, run op by op. `pinned` gives the results of its random draws."""

    program: Program
    inputs: Sequence[Tensor]
    sizes: Sizes
    pinned: Mapping[int, Tensor] = field(default_factory=dict)
    _indices: dict[int, Tensor] = field(default_factory=dict)

    @cached_property
    def _from_data(self) -> set[int | None]:
        found: set[int | None] = {n for n, x in enumerate(self.inputs) if is_inexact(x)}
        for step in self.program.steps:
            found.update(step.results if step.draws or found.intersection(step.reads) else ())
        return found

    def run(self, shaker: torch.Generator | None = None) -> list[Tensor]:
        """With `shaker`, every input and result is moved by about its rounding error."""

        def after(step: Instruction, number: int, result: Tensor) -> Tensor:
            if step.draws:
                return self.pinned.get(number, result)
            # Rounding may move an index that comes from the data, but not `(arange(4) * 0.5).long()`.
            if not (is_inexact(result) or number in self._from_data):
                return self._indices.setdefault(number, result)
            return result if find_op(step.op).is_view else shaken(shaker, result)

        with compat.isolated(), same_draws(self.inputs), torch.no_grad(), compat.no_autocast():
            return self.program.run([shaken(shaker, x.detach()) for x in self.inputs], self.sizes, after)

    def engine_mismatch(self, engine: Engine, made: Sequence[Tensor | None]) -> tuple[int, str] | None:
        """`first_mismatch` for an engine's results. One that ignores torch's switches meets full float32."""
        tf32 = engine.uses_tf32()
        gpu = next((tensor.device for tensor in self.inputs if tensor.is_cuda), None)
        with full_float32(gpu) if gpu and tf32 is not None else nullcontext():
            return self.first_mismatch(self.run(), made, _ENGINE_DIGITS_IN_TF32 if tf32 else _ENGINE_DIGITS)

    def first_mismatch(
        self, own: Sequence[Tensor], others: Sequence[Tensor | None], digits: float
    ) -> tuple[int, str] | None:
        """The first of `others` that is not the program's `own` result, and how far off it is.

        Agreement in the share `digits` of a dtype's digits passes at once. Otherwise the program is
        shaken to learn how far rounding can move that result: a cancelling sum or a kink moves far.
        """
        if any(x.is_cuda for x in self.inputs) and any(map(_rounds_to_tf32, self.program.steps)):
            digits = min(digits, _ENGINE_DIGITS_IN_TF32)
        suspects = {}
        for place, (mine, other) in enumerate(zip(own, others, strict=False)):
            if other is None:
                continue
            if (mine.shape, mine.dtype) != (other.shape, other.dtype):
                return place, f"{mine.dtype} {list(mine.shape)} against {other.dtype} {list(other.shape)}"
            share = torch.finfo(mine.dtype).eps ** digits if is_inexact(mine) else 0
            if _is_plainly_within(mine, other, share):
                continue
            if (distance := _distance(mine, other)) > share * _size(mine):
                suspects[place] = distance
        for seed in range(_SHAKEN_RUNS):
            if suspects:
                with suppress(RuntimeError, IndexError):  # shaking may move an index out of range
                    moved = self.run(torch.Generator().manual_seed(seed))
                    reach = {place: _distance(own[place], moved[place].nan_to_num()) for place in suspects}
                    suspects = {p: d for p, d in suspects.items() if not d <= _MARGIN * reach[p] < torch.inf}
        for place, distance in suspects.items():
            return place, f"off by {distance:.3g} where its norm is {_size(own[place]):.3g}"
        return None
