"""Reading one call's share of the user's own backward pass, without changing it.

A parameter's `.grad` also holds other calls, other losses and other ranks. So hooks sit on the call's own
autograd nodes, and read what enters them from outside and what leaves them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.util.devices import generator_state
from gradgauge.errors import summarise

_SIDE_ENTRY = (
    "a gradient entered the call's graph other than through its results. "
    "Return every tensor that the loss uses, and do not change a returned view in place"
)


@dataclass
class Flow:
    """What one backward pass sent into a call and got out of it, by name.

    Attributes:
        gradients: For the tensors whose gradients the pass asked for.
        draws: A generator of torch moved during the pass.
        is_last: The pass has freed the graph behind every result.
        obstacle: Why eager cannot be held to these gradients.
    """

    cotangents: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor | None] = field(default_factory=dict)
    autocast: tuple[str, str] | None = None
    create_graph: bool = False
    draws: bool = False
    is_last: bool = False
    obstacle: str | None = None


def edge_of(tensor: Tensor) -> object:
    """Where its gradient arrives. A later write in place gives the tensor another edge."""
    return id(tensor) if tensor.is_leaf else (tensor.grad_fn, tensor.output_nr)


def current_autocast() -> tuple[str, str] | None:
    kind = next((kind for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind)), None)
    return (kind, str(torch.get_autocast_dtype(kind)).removeprefix("torch.")) if kind else None


class Tap:
    """Follows each backward pass, and calls `done` at its end.

    Only the hooks hold it, and it holds none of their nodes, so it is freed with the graph.

    Attributes:
        kinds: The names of the call's autograd nodes.
    """

    def __init__(
        self,
        results: Mapping[str, Tensor],
        targets: Mapping[object, str],
        done: Callable[[Flow], None],
        device: torch.device,
    ) -> None:
        self._flow, self._done, self._targets, self._device = Flow(), done, list(targets.values()), device
        self._ends: dict[str, tuple[Any, int]] = {}
        self._entries: dict[object, str] = {}
        self._sums: dict[object, Tensor] = {}
        self._freed: set[int] = set()
        self._has_begun = False
        numbers: dict[Any, int] = {}
        nodes: list[Any] = []

        def place(node: Any, slot: int) -> object:
            """A target's name, one of the call's own nodes with its slot, or None."""
            is_leaf = node is not None and node.name().endswith("AccumulateGrad")
            if (name := targets.get(id(node.variable) if is_leaf else (node, slot))) is not None:
                self._ends[name] = node, slot
            if name is not None or node is None or is_leaf:
                return name
            if node not in numbers:
                numbers[node] = len(nodes)
                nodes.append(node)
            return numbers[node], slot

        for name, result in results.items():
            self._entries.setdefault(place(result.grad_fn, result.output_nr), name)
        for number, node in enumerate(nodes):  # which grows
            places = [place(*edge) for edge in node.next_functions]
            node.register_prehook(partial(self._guarded, self._enter, number))
            node.register_hook(partial(self._guarded, self._leave, places))
        self.kinds = {node.name() for node in nodes}

    @torch.compiler.disable
    def _guarded(self, read: Callable[..., None], where: Any, gradients: Any, _: Any = None) -> None:
        try:
            read(where, gradients)
        except Exception as error:  # training must go on
            self._flow.obstacle = f"its gradients could not be read ({summarise(error)})"

    def _begin(self) -> None:
        self._has_begun, self._asked, self._start = True, self._targets, generator_state(self._device)
        compat.after_backward(self._end)
        self._flow.autocast, self._flow.create_graph = current_autocast(), torch.is_grad_enabled()
        if not compat.asks_for_all_gradients():
            requested = compat.requested_edges() or ()
            self._asked = [
                name for name, end in self._ends.items() if compat.will_run(end[0]) or end in requested
            ]
        if "CheckpointFunctionBackward" in self.kinds:  # it reaches its parameters by a pass of its own
            self._flow.obstacle = (
                "it holds a reentrant checkpoint that runs in eager. Pass use_reentrant=False"
            )

    def _enter(self, number: int, gradients: tuple[Tensor | None, ...]) -> None:
        if not self._has_begun:
            self._begin()
        if not compat.graph_is_kept():
            self._freed.add(number)
        for slot, total in enumerate(gradients):
            own = self._sums.pop((number, slot), None)
            if total is None:
                continue
            outer = total.detach().clone() if own is None else total.detach() - own
            if name := self._entries.get((number, slot)):
                self._flow.cotangents[name] = outer
            elif outer.to_dense().nan_to_num(0, 0, 0).any():
                self._flow.obstacle = _SIDE_ENTRY

    def _leave(self, places: list[object], gradients: tuple[Tensor | None, ...]) -> None:
        for place, gradient in zip(places, gradients, strict=True):
            if place is not None and gradient is not None:
                earlier = self._sums.get(place)
                self._sums[place] = (
                    gradient.detach().clone() if earlier is None else earlier + gradient.detach()
                )

    @torch.compiler.disable
    def _end(self) -> None:
        flow, sums = self._flow, self._sums
        self._flow, self._sums, self._has_begun = Flow(), {}, False
        flow.gradients = {name: sums.get(name) for name in self._asked}
        flow.draws = generator_state(self._device) != self._start
        flow.is_last = all(place[0] in self._freed for place in self._entries if isinstance(place, tuple))
        self._done(flow)
