"""What a probe may know of the case. It never sees the backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from torch import Tensor

from gradgauge.case.prepared import PreparedCase
from gradgauge.objects import pytree
from gradgauge.oracle.reference import Reference
from gradgauge.steps.call import Call
from gradgauge.steps.observation import Observation

Thing = TypeVar("Thing")


class NoAnswer(Exception):
    """Eager gives this probe nothing to compare."""


@dataclass(frozen=True)
class ProbeContext:
    """`warmup` is the number of calls to make before something changes."""

    prepared: PreparedCase
    warmup: int

    def try_eager(self, call: Call) -> Observation:
        return Reference(self.prepared).interpreter().run(call)

    @cached_property
    def outputs(self) -> list[str]:
        """The results that are differentiated."""
        return self.try_eager(Call("first look")).differentiable

    def plain_arguments(self, transform: str) -> dict[str, Tensor]:
        tensors = self.prepared.named_tensors(self.prepared.inputs)
        if not tensors or len(tensors) != len(pytree.tensors(self.prepared.inputs)):
            raise NoAnswer(f"{transform} needs tensor arguments that are not the model's own")
        return tensors


def evenly_spaced(things: Sequence[Thing], most: int) -> list[Thing]:
    """At most so many, with the first and the last."""
    if len(things) <= most:
        return list(things)
    return [things[round(index * (len(things) - 1) / (most - 1))] for index in range(most)]
