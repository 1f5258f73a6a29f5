"""The last call that a compiled function completed, which is the one that `export` writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradgauge.base.objects import pytree
from gradgauge.engines.symbols import Size
from gradgauge.joint.call import CallInputs
from gradgauge.joint.trace import BoundTrace

_COPIED = (Tensor, dict, list)


@dataclass(frozen=True)
class Modes:
    """The global switches that a call was made under. `autocast` has a dtype or None for each device type."""

    has_gradients: bool
    autocast: dict[str, torch.dtype | None]
    default_dtype: torch.dtype

    @classmethod
    def now(cls) -> "Modes":
        autocast = {
            kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            for kind in ("cpu", "cuda")
        }
        return cls(torch.is_grad_enabled(), autocast, torch.get_default_dtype())

    @contextmanager
    def restored(self) -> Iterator[None]:
        before = Modes.now()
        self._set()
        try:
            yield
        finally:
            before._set()
            torch.clear_autocast_cache()

    def _set(self) -> None:
        torch.set_grad_enabled(self.has_gradients)
        torch.set_default_dtype(self.default_dtype)
        for kind, dtype in self.autocast.items():
            torch.set_autocast_enabled(kind, dtype is not None)
            if dtype:
                torch.set_autocast_dtype(kind, dtype)


@dataclass(frozen=True)
class Example:
    """A call, cut off from its autograd graph.

    Attributes:
        free: The symbolic dimensions, each as its tensor's `id` and its number.
        plan: What ran it.
        objects: The ids of the objects among the arguments that `arguments` may share with the caller.
    """

    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    free: set[tuple[int, int]]
    modes: Modes
    plan: BoundTrace
    objects: list[int]


LastCall = Example | str
"""A string says why there is no example."""


def noted(last: LastCall, arguments: Any, call: CallInputs, plan: BoundTrace) -> LastCall:
    """Take it before the call runs, which may change its arguments.

    A call that differs from the last in nothing but its tensors' values is not copied again.
    """
    if plan.trace.graph.transformed:
        return "the last call was made under torch.func or in forward mode"
    objects = [id(x) for x in call.arguments.objects if type(x) not in _COPIED]
    if type(last) is Example and last.plan is plan and last.objects == objects and not call.arguments.slots:
        return last
    first = len(call.state.tensors)
    pairs = zip(call.arguments.tensors, plan.trace.guards.tensors[first:], strict=True)
    shapes = {id(tensor): guard.shape for tensor, guard in pairs}
    free: set[tuple[int, int]] = set()

    def kept(tensor: Tensor) -> Tensor:
        alias = tensor.detach().requires_grad_(tensor.requires_grad)
        free.update(
            (id(alias), dim) for dim, size in enumerate(shapes.get(id(tensor), ())) if type(size) is Size
        )
        return alias

    return Example(pytree.map_tensors(kept, arguments), free, Modes.now(), plan, objects)
