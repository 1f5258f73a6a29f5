"""Saved, then loaded in a new process."""

from collections.abc import Iterator

from gradgauge.probes.base import Session, Survey
from gradgauge.probes.inventing import with_new_values
from gradgauge.probes.ways import by_backward, by_grad
from gradgauge.subject.call import Call


def sessions(survey: Survey) -> Iterator[Session]:
    calls = [
        Call("backward()", by_backward()),
        Call("autograd.grad", by_grad()),
        Call("new values", by_backward(), with_new_values(survey.subject), invented=True),
    ]
    yield Session(calls, "after loading", reloads=True)
