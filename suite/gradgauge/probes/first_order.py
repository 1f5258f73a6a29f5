"""Outputs and gradients over several calls, asked for in every way."""

from collections.abc import Iterator

from gradgauge.probes.base import ProbeContext, Series, spread
from gradgauge.probes.ways import by_backward, by_grad, only, pull_back, record_all
from gradgauge.steps.call import Call, Tape

_MOST_OUTPUTS_ALONE = 12


def all_series(context: ProbeContext) -> Iterator[Series]:
    targets = context.prepared.targets
    some = [name for name in targets if name in context.prepared.arguments]
    if len(some) in (0, len(targets)):
        some = targets[len(targets) // 2 :]

    def twice(tape: Tape) -> None:
        results = tape.forward()
        first = pull_back(tape, results, only(tape.targets, some), retain_graph=True)
        record_all(tape, "gradient", first)
        record_all(tape, "gradient from the second pass", pull_back(tape, results, tape.targets))

    calls = [
        Call("backward()", by_backward()),
        Call("autograd.grad", by_grad()),
        Call("backward() twice, accumulating", by_backward(rounds=2)),
        Call("autograd.grad for some tensors only", by_grad(targets=some)),
    ]
    if len(context.outputs) > 1:
        calls += [
            Call(f"{name} alone", by_grad([name])) for name in spread(context.outputs, _MOST_OUTPUTS_ALONE)
        ]
    yield Series([*calls, Call("retain_graph", twice)])
