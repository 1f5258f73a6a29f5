"""Saved, then loaded in a new process."""

from collections.abc import Iterator

from gradgauge.probes.base import ProbeContext, Series
from gradgauge.probes.inventing import with_new_values
from gradgauge.probes.ways import by_backward, by_grad
from gradgauge.steps.call import Call


def all_series(context: ProbeContext) -> Iterator[Series]:
    calls = [
        Call("backward()", by_backward()),
        Call("autograd.grad", by_grad()),
        Call("new values", by_backward(), with_new_values(context.prepared), invented=True),
    ]
    yield Series(calls, "after loading", reloads=True)
