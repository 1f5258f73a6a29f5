"""What a probe knows, and what it asks for."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from gradgauge.case.prepared import PreparedCase
from gradgauge.oracle.reference import Reference, Wrap
from gradgauge.steps.call import Call, Observation, Tape

Thing = TypeVar("Thing")


class NoAnswer(Exception):
    """Eager gives this probe nothing to compare."""


@dataclass(frozen=True)
class Series:
    """Calls to one compiled object, which is compiled on the first of them.

    Attributes:
        wrap: A transform, applied to the compiled object or, with `compile_wrapped`, before compiling.
        reloads: The calls go to a copy that was saved, and loaded in another process.
        caveat: What these calls leave out, for the cell's notes.
    """

    calls: Sequence[Call]
    label: str = ""
    wrap: Wrap | None = None
    compile_wrapped: bool = False
    reloads: bool = False
    caveat: str | None = None


@dataclass(frozen=True)
class ProbeContext:
    """A probe's view of the case. It never sees the backend."""

    prepared: PreparedCase
    warmup: int

    def try_eager(self, call: Call, wrap: Wrap | None = None) -> Observation:
        return Reference(self.prepared, wrap).interpreter().run(call)

    @cached_property
    def outputs(self) -> list[str]:
        """The results that require grad."""
        names: list[str] = []

        def look(tape: Tape) -> None:
            names.extend(tape.forward())

        self.try_eager(Call("context", look))
        return names


Probe = Callable[[ProbeContext], Iterable[Series]]


def spread(things: Sequence[Thing], most: int) -> list[Thing]:
    """At most so many, evenly spaced, with the first and the last."""
    if len(things) <= most:
        return list(things)
    return [things[round(index * (len(things) - 1) / (most - 1))] for index in range(most)]
