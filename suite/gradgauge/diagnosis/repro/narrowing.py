"""From a faulty model to the innermost submodule that shows the fault as a case of its own."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice

from gradgauge.diagnosis.repro.emit.submodule import SubmoduleSource
from gradgauge.diagnosis.repro.minify.call_tree import ModuleCall, call_tree
from gradgauge.diagnosis.repro.request import CellRequest
from gradgauge.results import Verdict
from gradgauge.runner import control
from gradgauge.runner.outcome import CellOutcome
from gradgauge.runner.worker import Returned


@dataclass(frozen=True)
class FaultyModule:
    call: ModuleCall
    request: CellRequest
    outcome: CellOutcome


@dataclass
class Narrowing:
    """Each trial compiles and judges one submodule alone, so its cost does not grow with the model."""

    whole: CellRequest
    outcome: CellOutcome

    @cached_property
    def is_on_any_model(self) -> bool:
        return self._symptom(self.outcome) == self._control_symptom

    def descent(self) -> list[FaultyModule]:
        """The whole case, and then ever smaller parts of it."""
        found = [FaultyModule(self._call_tree(), self.whole, self.outcome)]
        for parent in found:  # which grows
            trials = map(self._trial, _unlike_first(parent.call.children))
            found += islice((trial for trial in trials if self._is_alike(trial.outcome)), 1)
        return found

    def _call_tree(self) -> ModuleCall:
        if self.outcome.verdict is Verdict.TIMEOUT:  # every trial that shows it would take as long again
            return ModuleCall()
        reply = self.whole.isolation.run("the call tree", partial(call_tree, self.whole.case))
        return reply.value if isinstance(reply, Returned) else ModuleCall()

    def _trial(self, call: ModuleCall) -> FaultyModule:
        self.whole.tell(f"judging {call.path} alone")
        request = self.whole.on(SubmoduleSource(self.whole.case.source, call.path))
        return FaultyModule(call, request, request.judge())

    def _symptom(self, outcome: CellOutcome) -> object:
        return control.symptom(self.whole.probe, outcome.verdict, outcome.findings.get("evidence", {}))

    @cached_property
    def _control_symptom(self) -> object:
        return self._symptom(self.whole.on(control.CONTROL).judge())

    def _is_alike(self, part: CellOutcome) -> bool:
        whole = self.outcome
        if whole.verdict.is_loud_fault:
            errors = {each.location and each.location.label for each in (part, whole)}
            return part.verdict is whole.verdict and len(errors) == 1
        if not part.verdict.is_silent_fault or self._symptom(part) == self._symptom(whole):
            return part.verdict.is_silent_fault
        # A fault on a later call, or one that any model has, is not the one that the whole showed.
        mine, theirs = ((each.series, each.call) if each else () for each in (part.location, whole.location))
        return mine <= theirs and self._symptom(part) != self._control_symptom


def _unlike_first(calls: list[ModuleCall]) -> list[ModuleCall]:
    """One of each sequence of ops, the rare ones first. Its repeats could differ only by their data."""
    counts, seen, ranks = Counter(tuple(call.ops) for call in calls), Counter[tuple[str, ...]](), {}
    for call in calls:
        ops = tuple(call.ops)
        ranks[id(call)] = seen[ops] > 0, counts[ops], -len(ops)
        seen[ops] += 1
    return sorted((call for call in calls if call.ops), key=lambda call: ranks[id(call)])
