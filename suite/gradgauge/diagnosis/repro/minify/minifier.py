"""Making a spec as small as it can be while its script still shows the fault."""

import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from gradgauge.diagnosis.repro.emit import script
from gradgauge.diagnosis.repro.emit.spec import ReproSpec
from gradgauge.diagnosis.repro.minify import reductions
from gradgauge.diagnosis.repro.minify.candidates import CandidateRunner
from gradgauge.diagnosis.repro.minify.flatten import flattened
from gradgauge.diagnosis.repro.minify.op_list import Op, OpList
from gradgauge.diagnosis.repro.minify.symptoms import Symptom
from gradgauge.diagnosis.repro.source.literals import Unwritable

Thing = TypeVar("Thing")


class _OutOfTime(Exception):
    pass


def thinned(things: Sequence[Thing], suffices: Callable[[list[Thing]], bool]) -> list[Thing]:
    """Leave out halves, then quarters, down to single members, wherever the rest suffices."""
    kept, size = list(things), len(things)
    while size > 1:
        size = (min(size, len(kept)) + 1) // 2
        stop = len(kept)
        while stop > 0:
            start = max(0, stop - size)
            if (rest := kept[:start] + kept[stop:]) and suffices(rest):
                kept = rest
            stop = start
    return kept


@dataclass
class Minifier:
    """`spec` is the smallest so far. `approves` gives a second opinion on each that shows the symptom."""

    candidates: CandidateRunner
    symptom: Symptom
    spec: ReproSpec
    deadline: float
    ops_only: bool = False
    approves: Callable[[ReproSpec], bool] = lambda spec: True
    is_finished: bool = False

    def run(self) -> ReproSpec:
        with suppress(_OutOfTime):
            # Fewer calls and ops come first, since they make every later spec quicker to try.
            self._calls()
            self._ops()
            if self.ops_only and not self.spec.is_case:  # it is a straight line of ops now
                self.is_finished = True
                return self.spec
            self._sweep(reductions.scaffolding)
            if self._can_share_a_process():
                self._offer(lambda: replace(self.spec, apart=False))
            # Each reduction can open the way for another.
            before = None
            while before is not self.spec:
                before = self.spec
                for reduction in (
                    reductions.scaffolding,
                    reductions.sizes,
                    reductions.inputs,
                    reductions.source,
                ):
                    self._sweep(reduction)
                self._calls()
                self._sweep(reductions.calls)
            self._sweep(reductions.values)
            self.is_finished = True
        return self.spec

    def _offer(self, make: Callable[[], ReproSpec]) -> bool:
        if time.monotonic() > self.deadline:
            raise _OutOfTime
        try:
            candidate = make().tidy()
            if script.write(candidate).text == script.write(self.spec).text:
                return False
        except (SyntaxError, Unwritable):
            return False
        showing = self.candidates.showing(candidate, self.symptom)
        if showing is None or not self.approves(showing):
            return False
        self.spec = showing
        return True

    def _sweep(self, reduction: Callable[[ReproSpec], reductions.Offers]) -> None:
        tried: set[Hashable] = set()
        before = None
        while before is not self.spec:
            before = self.spec
            for key, make in reduction(before):
                if key not in tried:
                    tried.add(key)
                    if self._offer(make):
                        break

    def _calls(self) -> None:
        base = self.spec
        thinned(base.calls, lambda calls: self._offer(lambda: base.with_calls(calls)))

    def _can_share_a_process(self) -> bool:
        must_part = self.spec.reloads or self.symptom.nature.startswith(("Crash", "Timeout"))
        return not (must_part or self.candidates.shares_state(self.spec))

    def _ops(self) -> None:
        base = self.spec
        program = OpList.shared(self.candidates.programs(base))
        if program is None or not program.ops:
            return

        def suffices(ops: list[Op], bridged: bool) -> bool:
            return self._offer(lambda: flattened(base, program, program.part(set(ops), bridged=bridged)))

        ops = list(program.ops)
        if suffices(ops, bridged=False):
            ops = thinned(ops, lambda rest: suffices(rest, bridged=False))
            thinned(ops, lambda rest: suffices(rest, bridged=True))
