"""Outputs and gradients over several calls, asked for in every way."""

from collections.abc import Iterator

from gradgauge.probes.context import ProbeContext, evenly_spaced
from gradgauge.steps.call import Call, Series
from gradgauge.steps.derivatives import FORWARD_AND_BACKWARD, FORWARD_AND_GRAD, Backward, Forward, Grad

_MOST_OUTPUTS_ALONE = 12


def series(context: ProbeContext) -> Iterator[Series]:
    targets = tuple(context.prepared.targets)
    some = tuple(name for name in targets if name in context.prepared.arguments)
    if len(some) in (0, len(targets)):
        some = targets[len(targets) // 2 :]
    alone = evenly_spaced(context.outputs, _MOST_OUTPUTS_ALONE) if len(context.outputs) > 1 else []
    again = Forward("again", " of the second forward"), Backward("again")
    twice = Grad(wrt=some, retain_graph=True), Grad(what="gradient from the second pass")
    calls = [
        Call("backward()", FORWARD_AND_BACKWARD),
        Call("autograd.grad", FORWARD_AND_GRAD),
        Call("backward() twice, accumulating", (Forward(), Backward(accumulates=True), *again)),
        Call("autograd.grad for some tensors only", (Forward(), Grad(wrt=some))),
        *(Call(f"{name} alone", (Forward(), Grad(outputs=(name,)))) for name in alone),
        Call("retain_graph", (Forward(), *twice)),
    ]
    yield Series(calls)
