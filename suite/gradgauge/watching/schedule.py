"""Which calls of a compiled callable are checked."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from gradgauge.objects import pytree
from gradgauge.objects.walk import Edge

_FIRST_STEPS = 3  # TorchScript optimises on the second or the third call
_MOST_FLOATS = 64
# Dynamo treats a float as a constant, then as an input, and may go stale only after that.
_CHANGES = frozenset((1, 2, 3, *(4**power for power in range(1, 12))))


def shapes_of(args: Any, kwargs: Any) -> object:
    return tuple(None if x.is_nested else x.shape for x in pytree.tensors((args, kwargs)))


class Schedule:
    """For the calls with gradients enabled, or for those without.

    Attributes:
        is_owed: The next call is to be checked.
        unchecked: By their shapes, the calls that recompiled when it was too late for a copy.
    """

    def __init__(self, every: int) -> None:
        self._every = every
        self.calls, self.is_owed = 0, False
        self.unchecked: dict[object, str] = {}
        self._held: list[Edge] = []
        self._floats: dict[object, float] = {}
        self._changes: Counter[object] = Counter()

    def follow(self, numbers: Mapping[str, Edge], modules: Mapping[str, torch.nn.Module]) -> None:
        """A cached graph can lack the guard on a float, so its change need not bring a recompile."""
        layers = {name for name, module in modules.items() if type(module).__module__.startswith("torch.")}
        floats = [name for name, edge in numbers.items() if type(edge.value) is float]
        floats.sort(key=lambda name: name.rpartition(".")[0] in layers)  # those rarely change
        self._held = [numbers[name] for name in floats[:_MOST_FLOATS]]
        self._floats |= {edge.place: edge.value for edge in self._held}

    def advance(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Count a call, and say whether to check it."""
        self.calls += 1
        is_due = self.is_owed or self.calls <= _FIRST_STEPS or self.calls % self._every == 0
        self.is_owed = False
        if self.unchecked and self.unchecked.pop(shapes_of(args, kwargs), None):
            is_due = True
        try:
            held = [(edge.place, edge.get()) for edge in self._held]
        except LookupError:  # it was deleted
            held, self._held = [], []
        for place, value in (*held, *enumerate(args), *kwargs.items()):
            if type(value) is float and self._floats.setdefault(place, value) != value:
                self._floats[place] = value
                self._changes[place] += 1
                is_due |= self._changes[place] in _CHANGES
        return is_due
