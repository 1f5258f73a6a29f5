"""Which calls of a compiled callable are checked."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch

from gradgauge.base.objects import pytree
from gradgauge.base.objects.walk import Edge

_MOST_FLOATS = 64
# Dynamo treats a float as a constant, then as an input, and may go stale only after that.
_CHANGES = frozenset((1, 2, 3, *(4**power for power in range(1, 12))))


def shapes_of(args: Any, kwargs: Any) -> object:
    return tuple(None if x.is_nested else x.shape for x in pytree.tensors((args, kwargs)))


@dataclass
class Count:
    """The part of a schedule that holds nothing of the model, and may outlive it.

    Attributes:
        is_owed: The next call is to be checked.
        unchecked: By their shapes, the calls that recompiled when it was too late for a copy.
    """

    calls: int = 0
    is_owed: bool = False
    unchecked: dict[object, str] = field(default_factory=dict)
    _retries: int = 32  # enough for a gradient scaler to come down from any usual scale

    def retry(self) -> bool:
        """Check the next call too, unless too many were."""
        self._retries -= not self.is_owed
        self.is_owed |= self._retries >= 0
        return self._retries >= 0


class Schedule:
    """For the calls with gradients enabled, or for those without."""

    def __init__(self, first: int, every: int) -> None:
        self._first, self._every, self.count = first, every, Count()
        self._held: dict[object, Edge] = {}
        self._floats: dict[object, float] = {}
        self._changes: Counter[object] = Counter()

    def follow(self, numbers: Mapping[str, Edge], modules: Mapping[str, torch.nn.Module]) -> None:
        """A cached graph can lack the guard on a float, so its change need not bring a recompile."""
        # torch's own layers hold many rates and epsilons, which nobody changes.
        layers = {name for name, module in modules.items() if type(module).__module__.startswith("torch.")}
        own = (edge for name, edge in numbers.items() if name.rpartition(".")[0] not in layers)
        self._held = {
            edge.place: edge for edge in islice((x for x in own if type(x.value) is float), _MOST_FLOATS)
        }
        self._floats |= {place: edge.value for place, edge in self._held.items()}

    def advance(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_open: bool) -> bool:
        """Count a call, and say whether to check it. `is_open` means that a gradient is unjudged."""
        count = self.count
        count.calls += 1
        is_due = count.is_owed or count.calls <= self._first or count.calls % self._every == 0
        is_due |= is_open and count.calls < self._every and (count.calls <= 4 or count.calls.bit_count() == 1)
        count.is_owed = False
        if count.unchecked and (shapes := shapes_of(args, kwargs)) in count.unchecked:
            del count.unchecked[shapes]
            is_due = True
        try:
            held = [(place, edge.get()) for place, edge in self._held.items()]
        except LookupError:  # it was deleted
            held, self._held = [], {}
        for place, value in (*held, *enumerate(args), *kwargs.items()):
            if type(value) is float and self._floats.setdefault(place, value) != value:
                self._floats[place] = value
                self._changes[place] += 1
                is_due |= self._changes[place] in _CHANGES
        return is_due
