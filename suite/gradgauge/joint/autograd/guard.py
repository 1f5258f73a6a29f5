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


class _Result:
    """It holds neither the tensor nor its node, which hold it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.hooks = weakref.ref(tensor), compat.hooks_of(tensor)
        self.node, self.output = compat.node_number(tensor.grad_fn), tensor.output_nr
        self.own_hooks = (*self.hooks,)

    def is_watched(self) -> bool:
        tensor = self.tensor()
        if self.hooks.keys() - self.own_hooks or (tensor is not None and tensor.retains_grad):
            return True
        requested = compat.requested_edges() or ()
        return any(
            node and (compat.node_number(node), n) == (self.node, self.output) for node, n in requested
        )


class BackwardGuard:
    """For one call. `give_up` makes later calls run in eager."""

    _places: Sequence[Any] = ()
    _state: Sequence[tuple[StateRead, holders.Items]] = ()

    def __init__(self, give_up: Callable[[Refusal], None]) -> None:
        self.give_up = give_up
        self._results: dict[int, _Result] = {}
        self._nonlinear: set[tuple[int, object]] = set()

    def note_state(self, reads: Sequence[StateRead], places: Sequence[Any]) -> None:
        self._places, self._state = places, [(read, read.of(places)) for read in reads]

    def note_result(self, place: int, result: Tensor) -> None:
        if result.grad_fn:
            self._results[place] = _Result(result)

    def changes(self) -> Changes:
        """The state that the backward reads, and that is no longer as the forward left it."""
        if not self._state:
            return {}
        found = {read.holder: now for read, held in self._state if differ(now := read.of(self._places), held)}
        if names := [read.name for read, _ in self._state if read.holder in found]:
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
            self._nonlinear.add(step)
        if any(self._results[place].is_watched() for place in passed if place in self._results):
            self._refuse(
                "a higher derivative passes a result that has a hook, or whose gradient is asked for"
            )

    def _refuse(self, cause: str, line: SourceLine | None = None) -> None:
        error = refusal(cause, "Keep that step outside the compiled function", line)
        self.give_up(error)
        raise error
