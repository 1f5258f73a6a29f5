"""What the checks of one compiled callable add up to: its cell, and its warnings."""

import os
import re
import shlex
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from gradgauge.backends.base import Evidence
from gradgauge.diagnosis.watching.case_file import Moment, write_case
from gradgauge.diagnosis.watching.compilers import Compiler
from gradgauge.diagnosis.watching.coverage import Coverage
from gradgauge.diagnosis.watching.ledger import PROBE
from gradgauge.diagnosis.watching.recording import Recording
from gradgauge.diagnosis.watching.schedule import Count
from gradgauge.diagnosis.watching.session import Session
from gradgauge.errors import UsageError, summarise
from gradgauge.oracle.basis import Basis
from gradgauge.oracle.finding import Finding
from gradgauge.results import Cell, Verdict
from gradgauge.runner.outcome import CellOutcome, FaultLocation
from gradgauge.runner.verdict_builder import VerdictBuilder
from gradgauge.steps.call import Call

_STEPS_KEPT = 64


class Tally:
    """`counts` are those of the calls without gradients and with them. It holds nothing of the model."""

    def __init__(self, session: Session, compiler: Compiler, counts: Sequence[Count], name: str) -> None:
        self._session, self._counts, self.name = session, counts, name
        self._wanted_name, self._backend = compiler.name, compiler.backend
        self._options, self._flags = compiler.options, compiler.flags()
        self.daemons: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # that have made steps
        self.builder, self.device = VerdictBuilder(basis=Basis(is_stream=True)), "cpu"
        self.coverage = Coverage(self.builder.basis, counts[True].retry)
        self.obstacles: dict[str, None] = {}  # each stands in the way of a pass
        self._checked: tuple[set[int], set[int]] = set(), set()
        self._steps: set[int] = set()
        self._outputs: Counter[bool] = Counter()  # of calls with no backward, by whether compiled code ran
        self._command: str | None = None

    def take_name(self) -> None:
        """Callables of one name are numbered by their first calls, whose order all ranks share."""
        if not self.name:
            names, name = self._session.names, self._wanted_name
            names[name] += 1
            self.name = name if names[name] == 1 else f"{name}_{names[name]}"

    def skip(self, call: Call, reason: str, *, is_passing: bool = False, quietly: bool = False) -> None:
        """A reason that `is_passing` concerns this call alone, so other calls can still make a pass."""
        self.obstacles |= {} if is_passing else {reason: None}
        is_new = reason not in self.builder.skipped
        self.builder.skipped.append(reason)
        self.save()
        if is_new and self._session.warns_of_skips and not quietly:
            self._session.warn(f"gradgauge cannot judge {call.label} of {self.name}: {reason.rstrip('.')}.")

    def add_agreement(
        self, finding: Finding, recording: Recording, call: Call, number: int, evidence: Evidence | None
    ) -> None:
        """Only a call on which compiled code ran counts towards a pass."""
        builder, is_compiled = self.builder, evidence is None or evidence.forward > 0
        builder.add_finding(finding)
        self._checked[recording.with_grad].add(number)
        # A tensor that an earlier call left in the model is no weight, and need not get a gradient.
        shown, held = {**recording.flow.gradients, **recording.grads_after}, set(recording.leaves.values())
        if gradients := [name for name, gradient in shown.items() if gradient is not None or name in held]:
            self.coverage.has_backward = True
            weights = (x for name, x in recording.before().items() if name in held)
            self.coverage.add_check(gradients, recording.leaves, weights)
        if not finding.gradients:
            self._outputs[is_compiled] += bool(recording.changed) or any(
                map(torch.is_tensor, recording.seen.values.values())
            )
            return
        builder.saw_gradient = True
        builder.add_evidence(evidence, "", agreed=True, needs_backward=False)
        if is_compiled:
            builder.add_agreement(finding)
            self._steps |= {number} if recording.with_grad else set()
        else:
            builder.skipped.append("it ran in eager")

    def add_fault(
        self, finding: Finding, recording: Recording, call: Call, number: int, earlier: Sequence[Moment]
    ) -> str:
        """Returns the warning."""
        assert finding.fault
        self._checked[recording.with_grad].add(number)
        self.builder.add_finding(finding)
        self.builder.add_fault(finding.fault, call.label, call.label, FaultLocation(0, 0))
        sentence = f"a fault in {self.name}. On {call.label}, {finding.fault.sentence}."
        try:
            path = self._session.ledger().case_file(re.sub(r"\W+", "_", f"{self.name} {call.label}"))
            doubt = write_case(path, recording, call, earlier, f"gradgauge watch found {sentence}")
            self.builder.notes += [doubt] if doubt else []
        except Exception as error:
            self.builder.notes.append(advice := f"No case file could be written: {summarise(error)}")
        else:
            words = shlex.join([os.path.relpath(path), *self._flags, "--probe", "first_order"])
            self._command, advice = f"gradgauge check {words}", f"For the cause: gradgauge explain {words}"
        return f"gradgauge found {sentence} {advice}"

    def _verdict(self, outcome: CellOutcome) -> tuple[Verdict, str]:
        missed = (label for count in self._counts for label in count.unchecked.values())
        obstacles = [
            *self.obstacles,
            *(f"{label} recompiled, and no later call had its shapes" for label in missed),
        ]
        if unjudged := self.coverage.unjudged:
            more = f" and {len(unjudged) - 1} more" * (len(unjudged) > 1)
            why = self.builder.basis.left_out.get(unjudged[0], "it had none")
            obstacles.append(
                f"no step that was checked could judge the gradient for {unjudged[0]}{more}: {why}"
            )
        if outcome.verdict.is_fault or (outcome.verdict is not Verdict.OK and self.builder.saw_gradient):
            return outcome.verdict, outcome.detail
        if obstacles:
            rest = f" Otherwise, {outcome.detail}" if outcome.verdict is Verdict.OK else ""
            return Verdict.INCONCLUSIVE, f"Not everything was judged: {obstacles[0].rstrip('.')}.{rest}"
        if outcome.verdict is Verdict.OK:
            return outcome.verdict, outcome.detail
        if self.coverage.has_backward or not self._outputs.total():
            lack = (
                "no step that was checked had a gradient"
                if self.coverage.has_backward
                else "no call gave a tensor"
            )
            return (
                Verdict.INCONCLUSIVE,
                f"Nothing could be judged: {next(iter(self.builder.skipped), lack).rstrip('.')}.",
            )
        if not self._outputs[True]:
            return Verdict.NOT_COMPILED, "The outputs agree, but each call that was checked ran in eager."
        return Verdict.OK, "Its outputs agree with eager, and no gradient was taken through it."

    def _sample(self) -> str:
        kinds = zip(("calls without gradients", "steps"), self._counts, self._checked, strict=True)
        counts = [
            f"{len(checked):,} of {count.calls:,} {kind}" for kind, count, checked in kinds if count.calls
        ]
        return f"Checked {' and '.join(reversed(counts))}."

    def close(self) -> None:
        """Python has waited for every thread but the daemons."""
        for thread in self.daemons if self._counts[True].calls else ():
            if thread.is_alive() and thread is not threading.current_thread():
                self.obstacles[f"the thread {thread.name} was still running when the script ended"] = None
        if (
            not self._session.saves or self._session.ledger().output.folder.is_dir()
        ):  # it may have been temporary
            self.save()

    def save(self) -> None:
        if not (self.name and (self._session.saves or self.builder.silent)):
            return
        outcome, options = self.builder.outcome(), self._options
        findings: dict[str, Any] = dict(outcome.findings)
        findings["evidence"] |= {
            "steps": sorted(self._steps)[-_STEPS_KEPT:],
            "steps_run": self._counts[True].calls,
            "steps_checked": len(self._checked[True]),
        }
        verdict, detail = self._verdict(outcome)
        cell = Cell(
            scenario=self.name,
            backend=self._backend,
            params={"device": self.device, **({"options": options} if options else {})},
            probe=PROBE,
            verdict=verdict,
            detail=f"{detail} {self._sample()}",
            command=self._command,
            **findings,
        )
        try:
            self._session.ledger().add(cell)
        except (OSError, UsageError) as error:
            self._session.warn(f"gradgauge cannot save its results. {error}")
