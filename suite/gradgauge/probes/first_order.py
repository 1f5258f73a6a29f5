"""Outputs and gradients over several calls, asked for in every way."""

from collections.abc import Iterator

from gradgauge.probes.context import ProbeContext, evenly_spaced
from gradgauge.steps.call import Call, Series
from gradgauge.steps.changes import MoveValues, SetNumber
from gradgauge.steps.derivatives import (
    FORWARD_AND_BACKWARD,
    FORWARD_AND_GRAD,
    TWO_FORWARDS,
    Backward,
    Forward,
    Grad,
    GradInResult,
    NoteWrites,
)

IN_ANOTHER_RESULT = "a gradient in another result"
_MOST_OUTPUTS_ALONE = 12
_MOST_INNER_RESULTS = 4


def series(context: ProbeContext) -> Iterator[Series]:
    if watched := list(_watched_calls(context)):
        yield Series(watched, "as in the watched run")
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
        Call("the cotangent of a sum", (Forward(), Backward(change="constant"))),
        Call("two forwards before a backward", TWO_FORWARDS, invented=True),
        *_further_results(context),
    ]
    if context.parameters:  # at their first values, half of an adapter's gradients are zero
        calls.append(Call("moving the weights", (MoveValues(context.parameters),)))
        calls.append(Call("with moved weights", FORWARD_AND_BACKWARD, invented=True))
    yield Series(calls, meets_cache=True)


def _watched_calls(context: ProbeContext) -> Iterator[Call]:
    prepared = context.prepared
    for each in prepared.case.watched_calls:
        if numbers := tuple(SetNumber(*entry) for entry in each.numbers.items()):
            yield Call(f"the numbers of {each.label}", numbers)
        inputs = None if each.example is None else prepared.more_inputs[each.example]
        yield Call(each.label, FORWARD_AND_BACKWARD, inputs, mode=each.mode, autocast=each.autocast)


def _further_results(context: ProbeContext) -> Iterator[Call]:
    look = Call("a look", (NoteWrites(),))
    # A list that grows has its newest tensor under another name on each call.
    first = context.try_eager(look).written
    if first and (also := tuple(name for name in context.try_eager(look, look).written if name in first)):
        yield Call("results that are written and not returned", (Forward(also=also), Backward()))
    for name in evenly_spaced(context.outputs, _MOST_INNER_RESULTS) if len(context.outputs) > 1 else ():
        call = Call(IN_ANOTHER_RESULT, (Forward(), GradInResult(name)), about=name)
        if not context.try_eager(call).error:
            yield call
