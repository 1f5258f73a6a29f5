"""Which gradients of a compiled callable no check has judged yet.

Behind a layer that starts at zero, as in LoRA or a diffusion model, the first steps' gradients are all zero.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.oracle.basis import Basis

_WEIGHT_STATES = 3  # at which a gradient must be zero, to count as one that always is


class Coverage:
    """`on_gradient` is called when a step that is not checked has a gradient that none has judged."""

    def __init__(self, basis: Basis, on_gradient: Callable[[], object]) -> None:
        self._basis, self._on_gradient = basis, on_gradient
        self._wanted: dict[str, None] = {}
        self._leaves: dict[int, str] = {}
        self._missed: set[str] = set()
        self._weight_states: set[float] = set()
        self.has_backward = False

    def add_check(
        self, gradients: Iterable[str], leaves: Mapping[int, str], weights: Iterable[Tensor]
    ) -> None:
        """`leaves` names the user's own tensors, by `id`."""
        self._wanted |= dict.fromkeys(gradients)
        settled = {*self._basis.judged, *self._basis.noise}
        self._wanted = {name: None for name in self._wanted if name not in settled}
        zeros = self._wanted.keys() - self._basis.vague
        self._leaves = {key: name for key, name in leaves.items() if name in zeros}
        if self._wanted and len(self._weight_states) < _WEIGHT_STATES:
            self._weight_states.add(
                sum(float(x.detach().to_dense().abs().sum(dtype=torch.float64)) for x in weights)
            )

    @property
    def has_open_tensors(self) -> bool:
        return bool(self._wanted)

    @property
    def unjudged(self) -> list[str]:
        """Those that stand in the way of a pass. A weight that gets no gradient at all does not."""
        is_early = len(self._weight_states) < _WEIGHT_STATES
        doubtful = {*self._missed, *self._basis.vague, *(self._basis.unsure if is_early else ())}
        return [name for name in self._wanted if name in doubtful]

    def follow(self, results: Iterable[Tensor], first_node: int) -> None:
        """Hook the autograd nodes of a call that is not checked, which start at this number."""
        nodes = list(dict.fromkeys(result.grad_fn for result in results if result.grad_fn))
        if not self._basis.judged:
            for node in nodes:
                node.register_prehook(self._note_backward)
        known = set(nodes)
        for node in nodes if self._leaves else ():  # which grows
            edges: list[Any] = [edge for edge, _ in node.next_functions]
            names = [self._leaves.get(id(getattr(edge, "variable", None))) for edge in edges]
            if any(names):
                node.register_hook(partial(self._note_gradients, names))
            inner = {
                x for x in edges if x and x.next_functions and compat.node_number(x) >= first_node
            } - known
            known |= inner
            nodes += inner

    @property
    def needs_following(self) -> bool:
        return bool(self._leaves) or not (self._basis.smallest or self.has_backward)

    @torch.compiler.disable
    def _note_backward(self, _: Any) -> None:
        if not self.has_backward:
            self.has_backward = True
            self._on_gradient()

    @torch.compiler.disable
    def _note_gradients(self, names: list[str | None], gradients: Any, _: Any) -> None:
        pairs = zip(names, gradients, strict=True)
        arrived = {
            name
            for name, x in pairs
            if name and x is not None and (compat.is_transformed(x) or x.to_dense().any())
        }
        if arrived:
            self._missed |= arrived
            self._on_gradient()
