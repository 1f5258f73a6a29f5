"""What a backward graph assumes of the time between its forward and itself.

Eager runs a custom backward's Python code when its turn comes, sums all that arrives at a node before it
runs that node, and calls the hooks of a result whenever a derivative passes it. A graph is traced before.
"""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects import holders
from gradgauge.base.objects.swapping import differ
from gradgauge.joint.ir.linearity import Steps
from gradgauge.joint.ir.lines import Refusal, SourceLine, refusal

GUARD = "backward_guard"
"""The key under which a call's sizes carry its guard to each of its autograd nodes."""

Changes = Mapping[int, holders.Items]
"""The entries that a `StateRead` finds, by its holder."""


@dataclass(frozen=True)
class StateRead:
    """Entries of one of a call's holders that Python code reads in the backward. None is for all."""

    holder: int
    keys: Collection[str] | None
    name: str

    def of(self, places: Sequence[Any]) -> holders.Items:
        held = holders.items(places[self.holder])
        return held if self.keys is None else [x for x in held if type(x[0]) is str and x[0] in self.keys]


class BackwardGuard:
    """For one call. `give_up` makes later calls run in eager."""

    state: Sequence[tuple[StateRead, holders.Items]] = ()
    _places: Sequence[Any] = ()
    _nonlinear: frozenset[tuple[int, object]] = frozenset()

    def __init__(self, give_up: Callable[[Refusal], None]) -> None:
        self.give_up = give_up
        self._results: dict[int, tuple[Any, ...]] = {}

    def note_state(self, reads: Sequence[StateRead], places: Sequence[Any]) -> None:
        self._places, self.state = places, [(read, read.of(places)) for read in reads]

    def note_result(self, place: int, result: Tensor) -> None:
        """It keeps neither the tensor nor its node, which hold this guard."""
        if node := result.grad_fn:
            hooks, edge = compat.hooks_of(result), (compat.node_number(node), result.output_nr)
            self._results[place] = weakref.ref(result), edge, hooks, (*hooks,)

    def changes(self) -> Changes:
        """The state that the backward reads, and that is no longer as the forward left it."""
        found = {read.holder: now for read, held in self.state if differ(now := read.of(self._places), held)}
        if names := [read.name for read, _ in self.state if read.holder in found]:
            cause = f"its backward reads {names[0]}, which has changed since the forward"
            self.give_up(refusal(cause, "Set it before the forward, and keep it on ctx"))
        return found

    def require_exact(self, nonlinear: Steps, passed: Collection[int]) -> None:
        """Before a backward graph that has these nonlinear steps, and passes these results of the forward."""
        for key, line in nonlinear.items():
            if (step := (compat.backward_pass(), key)) in self._nonlinear:
                self._refuse(
                    "a backward that is not linear would act on parts of a gradient, not on their sum", line
                )
            self._nonlinear |= {step}
        if any(_is_watched(*self._results[place]) for place in passed if place in self._results):
            self._refuse(
                "a higher derivative passes a result that has a hook, or whose gradient is asked for"
            )

    def _refuse(self, cause: str, line: SourceLine | None = None) -> None:
        error = refusal(cause, "Keep that step outside the compiled function", line)
        self.give_up(error)
        raise error


def _is_watched(
    result: Callable[[], Tensor | None], edge: tuple[int, int], hooks: Mapping[int, Any], own: Collection[int]
) -> bool:
    """Whether the caller has hooked a result since the forward, or asks for its gradient."""
    if hooks.keys() - own or ((tensor := result()) is not None and tensor.retains_grad):
        return True
    return edge in [(compat.node_number(node), n) for node, n in compat.requested_edges() or () if node]
