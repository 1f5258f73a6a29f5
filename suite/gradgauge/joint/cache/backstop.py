"""Comparing a call with the Python code now and then, for state that no guard can see."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

import torch

from gradgauge.joint.ir.program import Instruction, Ref
from gradgauge.joint.ir.sizes import leaves
from gradgauge.joint.trace import Trace

_FIRST_INTERVAL = 8
_GROWTH = 4
_LONGEST_INTERVAL = 1000
_MOST_DIFFERENCES = 3


class Backstop:
    """When `countdown` runs out, every trace is `waiting`: it is verified the next time that it is used."""

    def __init__(self) -> None:
        self.countdown = self._interval = _FIRST_INTERVAL
        self.waiting: set[Trace] = set()
        self._differences = 0

    def begin_round(self, traces: Iterable[Trace]) -> None:
        self.waiting = set(traces)
        self.countdown = self._interval = min(self._interval * _GROWTH, _LONGEST_INTERVAL)

    def found_difference(self) -> bool:
        """Start again at the next call. True if the state changes too often to be followed in this way."""
        self.waiting, self.countdown, self._interval = set(), 1, 1
        self._differences += 1
        return self._differences >= _MOST_DIFFERENCES


def what_changed(old: Trace, new: Trace) -> str:
    """The first op in which two traces of one call differ, with its line."""
    assert old.check and new.check
    for before, after in zip_longest(old.check.program.steps, new.check.program.steps):
        same_op = before and after and before.op == after.op
        values = [
            (_plain(step), trace.check.constants_of(step))
            for step, trace in ((before, old), (after, new))
            if step and trace.check
        ]
        if same_op and repr(values[0]) == repr(values[1]):
            continue
        step = after or before
        where = f"`{step.line.source}` at {step.line.described()}" if step.line else step.op
        if not same_op:
            return f"{where} now runs other ops"
        was, now = (", ".join(map(_shown, [*plain, *constants])) for plain, constants in values)
        return f"{where} now gives {step.op} {now} in place of {was}"
    return "a value that it returns or stores has changed"


def _plain(step: Instruction) -> list[Any]:
    return [leaf for leaf in leaves([step.args, step.kwargs]) if not isinstance(leaf, Ref)]


def _shown(value: Any) -> str:
    is_small = isinstance(value, torch.Tensor) and value.numel() <= 4
    return (
        repr(value.tolist()) if is_small else "a tensor" if isinstance(value, torch.Tensor) else repr(value)
    )
