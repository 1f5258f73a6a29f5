"""What a probe may know of the case. It never sees the backend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradgauge.base.objects import pytree
from gradgauge.base.objects.reach import Reach
from gradgauge.case.cloning import are_equal
from gradgauge.case.prepared import PreparedCase
from gradgauge.oracle.allowance import elements
from gradgauge.oracle.reference import Reference
from gradgauge.oracle.rehearsal import rehearsed
from gradgauge.probes import AUTOCAST_DTYPES
from gradgauge.steps.call import Call
from gradgauge.steps.derivatives import FORWARD_AND_BACKWARD
from gradgauge.steps.observation import Observation, ValueKind

Thing = TypeVar("Thing")

GIVEN = Call("as given", FORWARD_AND_BACKWARD)
_NOTICEABLE = 1e-4


class NoAnswer(Exception):
    """Eager gives this probe nothing to compare."""


@dataclass(frozen=True)
class ProbeContext:
    """`warmup` is the number of calls to make before something changes, and `autocast` the dtypes to try."""

    prepared: PreparedCase
    warmup: int
    autocast: tuple[str, ...] = AUTOCAST_DTYPES

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self.prepared)

    def try_eager(self, *calls: Call, around_fn: Any = None) -> Observation:
        """What the last of these calls shows, on a new copy of the model. `around_fn` makes a context."""
        interpreter = self._reference.interpreter()
        if around_fn:
            interpreter = replace(interpreter, fn=partial(_within, around_fn, interpreter.fn))
        return [rehearsed(interpreter, call) for call in calls][-1]

    @cached_property
    def as_given(self) -> Observation:
        return self.try_eager(GIVEN)

    @cached_property
    def outputs(self) -> list[str]:
        """The results that are differentiated."""
        return self.as_given.differentiable

    @cached_property
    def model(self) -> Reach:
        """What the function holds, by name. Its objects are the user's own, and must not be changed."""
        with self.prepared.original.installed():
            return replace(self.prepared.original, reference=None).reach()

    @property
    def parameters(self) -> tuple[str, ...]:
        """The tensors that training would move."""
        prepared = self.prepared
        others = {*prepared.arguments, *prepared.original.hidden}
        return tuple(name for name in prepared.targets if name not in others)

    @property
    def warmed_up(self) -> list[Call]:
        return [GIVEN] * self.warmup

    def matters(self, *calls: Call) -> bool:
        """Whether eager takes these calls, and the last shows the same kind of result with other values."""
        before, after = self.as_given, self.try_eager(*calls)
        if after.error or (after.generator_state is None) != (before.generator_state is None):
            return False
        pairs: list[tuple[Tensor, Any]] = [
            (value, after.values.get(item))
            for item, value in before.values.items()
            if isinstance(value, Tensor) and item.kind is not ValueKind.STATE
        ]
        if not all(isinstance(new, Tensor) and new.dtype == old.dtype for old, new in pairs):
            return False
        rows = [(elements(old), elements(new)) for old, new in pairs]
        if any(old.shape != new.shape for old, new in rows):
            return False
        rows = [(old, new) for old, new in rows if not are_equal(old, new)]
        if any(not new.sum().isfinite() and (old.isfinite() > new.isfinite()).any() for old, new in rows):
            return False
        return any(_norm(_as_float(new) - _as_float(old)) > _NOTICEABLE * self._largest for old, new in rows)

    @cached_property
    def _largest(self) -> float:
        shown = (x for item, x in self.as_given.values.items() if item.kind is not ValueKind.STATE)
        return max((_norm(_as_float(elements(x))) for x in shown if isinstance(x, Tensor)), default=0.0)

    def plain_arguments(self, transform: str) -> dict[str, Tensor]:
        tensors = self.prepared.named_tensors(self.prepared.inputs)
        if not tensors or len(tensors) != len(pytree.tensors(self.prepared.inputs)):
            raise NoAnswer(f"{transform} needs tensor arguments that are not the model's own")
        return tensors


def _as_float(row: Tensor) -> Tensor:
    return row.to(torch.promote_types(row.dtype, torch.float32))


def _norm(row: Tensor) -> float:
    """Of the finite values. Float64 is several times as slow, so it serves only where the squares need it."""
    quick = float(row.norm())
    return quick if 1e-15 < quick < math.inf else float(row.double().nan_to_num(0, 0, 0).norm())


def _within(context: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    with context():
        return fn(*args, **kwargs)


def evenly_spaced(things: Sequence[Thing], most: int) -> list[Thing]:
    """At most so many, with the first and the last."""
    if len(things) <= most:
        return list(things)
    return [things[round(index * (len(things) - 1) / (most - 1))] for index in range(most)]
