"""What a probe's way of differentiating does, learnt by playing it on stand-in scalars.

So a reproducer follows the probes as they are, and keeps no second description of them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradgauge.backends.recipe import keywords
from gradgauge.repro.emit.spec import Move
from gradgauge.steps.call import Tape


def _subset(chosen: Sequence[Tensor], known: Mapping[str, Tensor]) -> tuple[str, ...] | None:
    names = tuple(name for name, tensor in known.items() if any(tensor is each for each in chosen))
    return None if len(names) == len(known) else names


class _Rehearsal(TorchFunctionMode):
    def __init__(self, outputs: Sequence[str], targets: Sequence[str]) -> None:
        super().__init__()
        self.targets = {name: torch.ones((), requires_grad=True) for name in targets}
        self.moves: list[Move] = []
        self._outputs = outputs
        self._results: dict[str, Tensor] = {}
        self._gradients: dict[int, tuple[int, Tensor]] = {}  # by id: the move that gave it

    def evaluate(self) -> Any:
        return self.forward()

    def forward(self) -> dict[str, Tensor]:
        self.moves.append(Move("forward"))
        total = sum(self.targets.values(), torch.ones((), requires_grad=True))
        self._results = {name: total.sin() for name in self._outputs}
        return self._results

    def cotangent(self, name: str, like: Tensor) -> Tensor:
        return torch.ones(())

    def record(self, what: str, target: str, gradient: Tensor | None) -> None:
        if id(gradient) in self._gradients:
            index = self._gradients[id(gradient)][0]
            self.moves[index] = replace(self.moves[index], what=what)
        elif self.moves[-1:] != [Move("collect", what=what)]:
            self.moves.append(Move("collect", what=what))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.backward:
            self.moves.append(Move("backward", of=_subset(args[0], self._results)))
        if func is not torch.autograd.grad:
            return func(*args, **kwargs)
        results, targets = args[:2]
        after = self._gradients.get(id(results[0]), (None,))[0]
        of = _subset(results, self._results) if after is None else None
        options = {"create_graph": True} if kwargs.get("create_graph") else {}
        options = options or ({"retain_graph": True} if kwargs.get("retain_graph") else {})
        found = [gradient.clone() for gradient in func(*args, **kwargs)]  # each its own object
        self._gradients |= {id(gradient): (len(self.moves), gradient) for gradient in found}
        self.moves.append(Move("grad", after, of, _subset(targets, self.targets), keywords(**options)))
        return tuple(found)


def moves_of(way: Callable[[Tape], None], outputs: Sequence[str], targets: Sequence[str]) -> tuple[Move, ...]:
    with _Rehearsal(outputs or ["output"], targets) as rehearsal:
        way(rehearsal)
    return tuple(rehearsal.moves)
