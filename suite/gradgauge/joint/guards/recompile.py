"""Explain each recompile, and choose which dimensions become dynamic."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from gradgauge.joint.frontend.substitute import CallInputs, argument_name
from gradgauge.joint.frontend.trace import TensorGuard
from gradgauge.objects.pytree import is_inexact
from gradgauge.objects.snapshot import Path, Snapshot, keys_of, name_of

_SMALL = 3  # up to here, a size is more often a number of coordinates than of items


@dataclass(frozen=True)
class Change:
    """`keys` lead to the piece of the function's state that changed, if one did."""

    sentence: str
    keys: Sequence[Any] = ()


@dataclass(frozen=True)
class Situation:
    """All that one trace was made for."""

    state: list[tuple[Any, Path]]
    arguments: list[tuple[Any, str]]
    modes: tuple[Any, ...]
    guards: dict[str, TensorGuard]

    @classmethod
    def of(
        cls,
        state: Snapshot,
        arguments: Snapshot,
        parameters: Sequence[str],
        modes: Any,
        guards: dict[str, TensorGuard],
    ) -> "Situation":
        """From snapshots that explain themselves."""
        names = [argument_name(path, parameters) for path in arguments.explained()]
        paths = list(zip(state.tokens, state.explained(), strict=True))
        return cls(paths, list(zip(arguments.tokens, names, strict=True)), modes, guards)

    def since(self, before: "Situation") -> Change:
        for (old, _), (new, path) in zip(before.state, self.state, strict=False):
            if old != new:
                return Change(f"{name_of(path) or 'the function'} changed", keys_of(path))
        for (old, _), (new, name) in zip(before.arguments, self.arguments, strict=False):
            if old != new:
                return Change(f"{name} changed")
        if before.modes != self.modes:
            return Change("the grad mode, autocast or another global switch changed")
        for name, guard in self.guards.items():
            if name in before.guards and (what := before.guards[name].difference(guard)):
                return Change(f"the {what} of {name} changed")
        return Change("which tensors have a .grad changed")


@dataclass
class Shapes:
    _last: dict[str, tuple[int, ...]] = field(default_factory=dict)
    _varied: set[tuple[str, int]] = field(default_factory=set)

    def free(self, call: CallInputs, names: Sequence[str], every: bool) -> set[tuple[int, int]]:
        """Dimensions seen to vary, and those of arguments that are likely to, or `every` one."""
        free = set()
        for place, (name, tensor) in enumerate(zip(names, call.tensors, strict=True)):
            before, self._last[name] = self._last.get(name, ()), tuple(tensor.shape)
            pairs = enumerate(zip(before, tensor.shape, strict=False))
            self._varied |= {(name, dim) for dim, (old, new) in pairs if old != new}
            is_weight = isinstance(tensor, nn.Parameter) or name.endswith(".grad")
            is_data = place >= len(call.state.tensors) and not is_weight
            holds_indices = not is_inexact(tensor)
            for dim, size in enumerate(tensor.shape):
                likely = size > _SMALL and (dim == 0 or holds_indices)
                if (name, dim) in self._varied or (is_data and (likely or every)):
                    free.add((place, dim))
        return free
