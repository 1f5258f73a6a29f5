"""What a backward graph assumes of the time between its forward and itself.

Eager runs a custom backward's Python code when its turn comes, sums all that arrives at a node before it
runs that node, and calls the hooks of a result whenever a derivative passes it. A graph is traced before.
"""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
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


@dataclass(frozen=True)
class _Result:
    """It holds neither the tensor nor its node, which hold it."""

    tensor: "weakref.ref[Tensor]"
    node: int
    output: int
    hooks: Mapping[int, Any]
    own_hooks: frozenset[int]

    @classmethod
    def of(cls, tensor: Tensor) -> "_Result":
        with tensor.register_hook(lambda _: None) as handle:
            hooks: Any = handle.hooks_dict_ref()
        return cls(
            weakref.ref(tensor), compat.node_number(tensor.grad_fn), tensor.output_nr, hooks, frozenset(hooks)
        )

    def is_watched(self) -> bool:
        tensor = self.tensor()
        if self.hooks.keys() - self.own_hooks or (tensor is not None and tensor.retains_grad):
            return True
        requested = compat.requested_edges() or ()
        return any(
            node and (compat.node_number(node), n) == (self.node, self.output) for node, n in requested
        )


@dataclass
class BackwardGuard:
    """For one call. `give_up` makes later calls run in eager."""

    give_up: Callable[[Refusal], None]
    _places: Sequence[Any] = ()
    _state: list[tuple[StateRead, holders.Items]] = field(default_factory=list)
    _results: dict[int, _Result] = field(default_factory=dict)
    _nonlinear: set[tuple[int, object]] = field(default_factory=set)

    def note_state(self, reads: Sequence[StateRead], places: Sequence[Any]) -> None:
        self._places, self._state = places, [(read, read.of(places)) for read in reads]

    def note_results(self, results: Mapping[int, Tensor]) -> None:
        self._results = {place: _Result.of(y) for place, y in results.items() if y.grad_fn}

    def changes(self) -> Changes:
        """The state that the backward reads, and that is no longer as the forward left it."""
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
