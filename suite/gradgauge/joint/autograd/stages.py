"""Results that are computed from other results, joined to autograd as eager's would be.

The forward still runs as one graph. Each later result then gets an autograd node with edges to the results
that it came from. If nobody looks at their gradients, that node hands its cotangents to the first one, which
runs one backward graph for the whole call. Otherwise it runs a backward that stops at those results.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.engines.symbols import Sizes
from gradgauge.joint.autograd.function import (
    ANCHOR,
    GraphFunction,
    GraphNode,
    Handover,
    Stage,
    second_backward,
)

_NOT_YET = torch.empty(0, device="cpu")


def join_first(
    function: GraphFunction, values: list[Tensor], sizes: Sizes, made: Sequence[Tensor], outputs: list[Tensor]
) -> Tensor:
    """Replace the first stage's `outputs`, and give the link that the later stages need."""
    for place in function.leaves:
        outputs[place] = made[place].detach().requires_grad_()
    values += [outputs[place] if place in function.leaves else _NOT_YET for place in function.kept]
    # Results can require grad with no input behind them, as those of a view taken under no_grad do.
    sources = [values[place] for place in function.wrt] + [ANCHOR] * (not function.groups)
    with torch.enable_grad():
        *results, link = _First.apply(function, sizes, (values, made, function.stages[0]), *sources)
    for place, result in zip(function.stages[0].outputs, results, strict=True):
        outputs[place] = result
    return link


def join_later(link: Any, stage: Stage, made: Sequence[Tensor], outputs: list[Tensor]) -> None:
    first = link.grad_fn
    first_kept = len(first.values) - len(first.function.kept)
    earlier = {first_kept + first.function.kept.index(n): outputs[n] for n in stage.ancestors}
    with torch.enable_grad():
        results = _Later.apply((first, stage, made, earlier), link, *earlier.values())
    for place, result in zip(stage.outputs, results, strict=True):
        outputs[place] = result


def _results(function: GraphFunction, stage: Stage, made: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """An alias stays a view, so that autograd refuses it after a write to its base, as in eager."""
    aliases = {alias.place for alias in function.aliases}
    return tuple(made[place] if place in aliases else made[place].detach() for place in stage.outputs)


def _spread(function: GraphFunction, stage: Stage, cotangents: Sequence[Any]) -> list[Tensor | None]:
    given = dict(zip(stage.outputs, cotangents, strict=False))
    return list(map(given.get, range(len(function.differentiable))))


class _First(GraphNode):
    """Holds what the backward needs. Its last output makes it run after all the later nodes."""

    @staticmethod
    def forward(ctx: Any, function: GraphFunction, sizes: Sizes, call: Any, *_: Tensor) -> Any:
        values, made, ctx.stage = call
        GraphNode.keep(ctx, function, sizes, values, made)
        ctx.handover = None
        return *_results(function, ctx.stage, made), torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        handover, ctx.handover = _handover(ctx), None
        every = _spread(ctx.function, ctx.stage, cotangents)
        for place, cotangent in handover.cotangents.items():
            every[place] = cotangent
        gradients = GraphNode.gradients(ctx, every, handover)
        for place, part in handover.gradients:
            gradients[place] = part if gradients[place] is None else gradients[place] + part
        return None, None, None, *gradients, None


def _handover(first: Any) -> Handover:
    if first.handover is None or first.handover.backward_pass != compat.backward_pass():
        first.handover = Handover(compat.backward_pass())
    return first.handover


class _Later(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.first, ctx.stage, made, ctx.earlier = call
        ctx.set_materialize_grads(False)
        return _results(ctx.first.function, ctx.stage, made)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        first, earlier, sent = ctx.first, ctx.earlier, {}
        if any(cotangent is not None for cotangent in cotangents):
            function, handover = first.function, _handover(first)
            if first.values is None:
                raise second_backward()
            edges = dict(zip(earlier, ctx.next_functions[1:], strict=True))
            cuts = function.watched({place: (earlier[place], edge) for place, edge in edges.items()})
            every = _spread(function, ctx.stage, cotangents)
            handover.results.update(earlier)
            if cuts:
                found = GraphNode.gradients(first, every, handover, cuts)
                sent = {function.wrt[n]: found[n] for n in cuts}
                handover.gradients += [(n, y) for n, y in enumerate(found) if y is not None and n not in cuts]
            else:
                handover.cotangents.update((n, y) for n, y in enumerate(every) if y is not None)
            if not any(function.wanted_groups(first.next_functions)):
                first.handover = None  # the first node may never run, and the results would keep it alive
        return None, None, *map(sent.get, earlier)
