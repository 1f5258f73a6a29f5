"""Arguments that share memory or are lazily negated, and callers who write in place."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects import pytree
from gradgauge.case.cloning import is_writable
from gradgauge.probes.context import GIVEN, NoAnswer, ProbeContext, evenly_spaced
from gradgauge.steps.call import Call, Series
from gradgauge.steps.changes import Overwrite
from gradgauge.steps.derivatives import Backward, Forward, Reread
from gradgauge.steps.observation import ValueKind

_MOST = 4


def series(context: ProbeContext) -> Iterator[Series]:
    if reason := compat.turned_off("aliasing"):
        raise NoAnswer(reason)
    negated = Call("negative or conjugate views", (Forward(change="negated"), Backward()))
    # Overlap comes first: a graph that was compiled for separate arguments is the one at risk.
    # Negative views come last: Inductor fails them on most models, which would hide a model's own fault.
    yield Series([*context.warmed_up, *_shared_memory(context), *_writes(context), GIVEN, negated])


def _shared_memory(context: ProbeContext) -> Iterator[Call]:
    inputs = context.prepared.inputs
    named = {name: x for name, x in context.prepared.named_tensors(inputs).items() if is_writable(x)}

    def call(label: str, about: str, swaps: dict[int, Tensor]) -> Call:
        swapped = pytree.map_tensors(lambda x: swaps.get(id(x), x), inputs)
        return replace(GIVEN, label=label, about=about, inputs=swapped, invented=True)

    pairs = [
        (f"{one} and {other}", a, b)
        for (one, a), (other, b) in combinations(named.items(), 2)
        if a is not b and (a.dtype, a.device) == (b.dtype, b.device) and a.numel() and b.numel()
    ]
    pairs = sorted(pairs, key=lambda pair: pair[1].shape != pair[2].shape)[:_MOST]
    for about, a, b in pairs:
        yield call("overlapping arguments", about, dict(zip((id(a), id(b)), _overlapping(a, b), strict=True)))
    for about, a, b in pairs:
        if a.shape == b.shape:
            yield call("one tensor as two arguments", about, {id(b): a})


def _overlapping(a: Tensor, b: Tensor) -> list[Tensor]:
    """`b` starts half-way through `a`. Each keeps its flags, so that no guard asks for a new graph."""
    start = a.numel() // 2
    memory = torch.cat([a.detach().flatten(), b.detach().flatten()])
    views = memory[: a.numel()].view(a.shape), memory[start : start + b.numel()].view(b.shape)
    if not (a.requires_grad or b.requires_grad):
        return list(views)
    leaves = [view.detach().requires_grad_(x.requires_grad) for view, x in zip(views, (a, b), strict=True)]
    return [leaf if x.is_leaf else leaf.clone() for leaf, x in zip(leaves, (a, b), strict=True)]


def _writes(context: ProbeContext) -> Iterator[Call]:
    shown = context.as_given.of_kind(ValueKind.OUTPUT).items()
    results = [(i.label, x) for i, x in shown if isinstance(x, Tensor) and i.root == "output"]
    given = {id(x): name for name, x in context.prepared.named_tensors(context.prepared.inputs).items()}
    arguments = [(given.get(id(x), "a weight"), x) for x in pytree.tensors(context.prepared.inputs)]
    for in_result, tensors in ((False, arguments), (True, results)):
        label = f"{'a result' if in_result else 'an input'} overwritten before the backward"
        for place in evenly_spaced([n for n, (_, x) in enumerate(tensors) if is_writable(x)], _MOST):
            write = Overwrite(place, in_result, -2.0)
            call = Call(
                label, (Forward(), write, Backward(), Reread(" after the write")), about=tensors[place][0]
            )
            if compat.is_refusal_of_write(context.try_eager(call).error):
                write = replace(write, misuse=True)
                call = replace(call, steps=(Forward(), write, Backward(), replace(write, factor=-0.5)))
            yield call
