"""Explain each recompile, and choose which dimensions become dynamic."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from gradgauge.base.objects.pytree import is_inexact
from gradgauge.base.objects.snapshot import Path, Snapshot, name_of
from gradgauge.joint.call import CallInputs, argument_name
from gradgauge.joint.guards.tensors import TensorGuard
from gradgauge.joint.ir.lines import SourceLine, located

_SMALL = 3  # up to here, a size is more often a number of coordinates than of items


@dataclass(frozen=True)
class Situation:
    """All that one trace was made for. `fixed_at` is where the code depended on a tensor's size."""

    state: list[tuple[Any, Path]]
    arguments: list[tuple[Any, str]]
    modes: tuple[Any, ...]
    guards: dict[str, TensorGuard]
    summaries: tuple[dict[str, Any], dict[str, Any]]
    fixed_at: dict[str, SourceLine] = field(default_factory=dict)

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
        names = [argument_name(name_of(path), parameters) for path in arguments.explained()]
        paths = list(zip(state.tokens, state.explained(), strict=True))
        tokens = list(zip(arguments.tokens, names, strict=True))
        return cls(paths, tokens, modes, guards, (state.summaries, arguments.summaries))

    def changed_since(self, before: "Situation") -> list[list[str]]:
        """The names in the state, and then in the arguments, that hold other values."""
        return [
            [name for name, summary in now.items() if old.get(name, summary) != summary]
            for old, now in zip(before.summaries, self.summaries, strict=True)
        ]

    def since(self, before: "Situation") -> str:
        """Why a new trace is needed."""
        for (old, _), (new, path) in zip(before.state, self.state, strict=False):
            if old != new:
                return f"{name_of(path) or 'the function'} changed"
        for (old, _), (new, name) in zip(before.arguments, self.arguments, strict=False):
            if old != new:
                return f"{name} changed"
        if before.modes != self.modes:
            return "the grad mode, autocast or another global switch changed"
        for name, guard in self.guards.items():
            if name in before.guards and (what := before.guards[name].difference(guard)):
                line = before.fixed_at.get(name) if what == "shape" else None
                where = f", and the code depends on it{located(line)}" if line else ""
                return f"the {what} of {name} changed{where}"
        return "which tensors have a .grad changed"


@dataclass
class Shapes:
    _last: dict[str, tuple[int, ...]] = field(default_factory=dict)
    _varied: set[tuple[str, int]] = field(default_factory=set)

    def free(self, call: CallInputs, names: Sequence[str], every: bool) -> set[tuple[int, int]]:
        """Dimensions seen to vary, and of arguments and activations those likely to, or `every` one."""
        free = set()
        for place, (name, tensor) in enumerate(zip(names, call.tensors, strict=True)):
            before, self._last[name] = self._last.get(name, ()), tuple(tensor.shape)
            pairs = enumerate(zip(before, tensor.shape, strict=False))
            self._varied |= {(name, dim) for dim, (old, new) in pairs if old != new}
            is_weight = isinstance(tensor, nn.Parameter) or name.endswith(".grad")
            is_data = (place >= len(call.state.tensors) or not tensor.is_leaf) and not is_weight
            holds_indices = not is_inexact(tensor)
            for dim, size in enumerate(tensor.shape):
                likely = size > _SMALL and (dim == 0 or holds_indices)
                if (name, dim) in self._varied or (is_data and (likely or every)):
                    free.add((place, dim))
        return free
