"""What a training loop does: optimiser steps, two forwards before a backward, results that are kept."""

from collections.abc import Iterator

from gradgauge.probes.context import ProbeContext
from gradgauge.steps.call import Call, Series
from gradgauge.steps.changes import OptimiserStep
from gradgauge.steps.derivatives import (
    FORWARD_AND_BACKWARD,
    SECOND_FORWARD,
    TWO_FORWARDS,
    Backward,
    Forward,
    Grad,
    Reread,
)

_STEPS = 3


def series(context: ProbeContext) -> Iterator[Series]:
    kept = Forward(), Backward(accumulates=True), SECOND_FORWARD, Backward("again")
    calls = [
        *context.warmed_up,
        Call("a result that is kept", (*kept, Reread(", read after the next call")), invented=True),
        Call("two forwards before a backward", TWO_FORWARDS, invented=True),
    ]
    # Among several outputs, only a loss tells which parameters a loop leaves without a gradient.
    has_one_loss = len(context.outputs) == 1
    if len(context.outputs) > 1:
        calls.append(Call("the first output alone", (Forward(), Grad(outputs=(context.outputs[0],)))))
    if context.parameters and context.outputs:
        step = OptimiserStep(context.parameters, decays_all=not has_one_loss)
        calls += [Call("a step with weight decay", (*FORWARD_AND_BACKWARD, step), invented=True)] * _STEPS
    yield Series(calls)
