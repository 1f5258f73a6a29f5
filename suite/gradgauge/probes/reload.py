"""Saved, then loaded in a new process."""

from collections.abc import Iterator

from gradgauge.probes.context import ProbeContext
from gradgauge.probes.inputs import with_new_values
from gradgauge.steps.call import Call, Series
from gradgauge.steps.derivatives import FORWARD_AND_BACKWARD, FORWARD_AND_GRAD


def series(context: ProbeContext) -> Iterator[Series]:
    calls = [
        Call("backward()", FORWARD_AND_BACKWARD),
        Call("autograd.grad", FORWARD_AND_GRAD),
        Call("new values", FORWARD_AND_BACKWARD, with_new_values(context.prepared), invented=True),
    ]
    yield Series(calls, "after loading", reloads=True)
