"""Everything that one call can read: the function's state, the arguments, and the tensors in both."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from gradgauge.base.objects import holders, snapshot, threads
from gradgauge.base.objects.snapshot import Slot, Snapshot, is_number
from gradgauge.base.objects.swapping import showing
from gradgauge.base.objects.twins import Twins


@dataclass(frozen=True)
class PythonState:
    """The places of a function's state, without the arguments of the call that found them."""

    places: Sequence[Any]
    attributes: Sequence[threads.PerThread]

    @contextmanager
    def showing(self, contents: Sequence[holders.Items]) -> Iterator[None]:
        with threads.installed(self.attributes), showing(self.places, contents):
            yield


@dataclass(slots=True)
class CallInputs:
    """Everything that one call can read. `grads` holds the `.grad` of the first tensors, if they matter."""

    state: Snapshot
    arguments: Snapshot
    tensors: list[Tensor]
    grads: list[Tensor | None] | None
    twins: Twins | None = None

    @property
    def holders(self) -> list[Any]:
        return self.state.holders + self.arguments.holders

    @property
    def holder_paths(self) -> list[snapshot.Path]:
        return self.state.holder_paths + self.arguments.holder_paths

    @property
    def slots(self) -> list[Slot]:
        return self.state.slots + self.arguments.slots

    @property
    def arrays(self) -> list[np.ndarray]:
        return self.state.arrays + self.arguments.arrays

    def unshared(self) -> "CallInputs":
        """The call on which stand-ins can be put without another thread meeting them."""
        if not threads.others_run_user_code():
            return self
        twins = Twins(self.state, self.arguments)
        state, arguments = twins.snapshot(self.state), twins.snapshot(self.arguments)
        return CallInputs(state, arguments, self.tensors, twins.of(self.grads), twins)

    def own(self, place: Any) -> Any:
        """A module's globals or a tensor's attributes, as the function sees them in this call."""
        return self.twins.known(place) if self.twins else place

    def python_state(self) -> "PythonState":
        return PythonState(self.state.holders, self.twins.attributes if self.twins else ())

    def detached(self) -> "CallInputs":
        return CallInputs(self.state, self.arguments, [tensor.detach() for tensor in self.tensors], None)

    def numbers(self) -> dict[str, Any]:
        """The changing numbers, by the names that a trace's source has for them."""
        return {f"n{n}": slot.value for n, slot in enumerate(self.slots) if is_number(slot.value)}

    def names(self, parameters: Sequence[str] = ()) -> list[str]:
        """Each tensor's name. `parameters` names the positional arguments."""
        names = list(map(snapshot.name_of, self.state.paths))
        for path in self.arguments.paths:
            names.append(argument_name(snapshot.name_of(path), parameters, names))
        return names


def argument_name(name: str, parameters: Sequence[str], tensors: Sequence[str] = ()) -> str:
    """For what a snapshot of the arguments calls `name`."""
    kind, first, *rest = f"{name}.".split(".")
    if kind == "grads":
        return f"{tensors[int(first)]}.grad" if first and int(first) < len(tensors) else "a .grad"
    if kind == "0" and first:
        first = parameters[int(first)] if int(first) < len(parameters) else f"args.{first}"
    return ".".join([first, *rest]).rstrip(".") or "the arguments"
