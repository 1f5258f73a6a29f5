"""What the checks of one compiled callable add up to: its cell, and its warnings."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from gradgauge.backends.base import Evidence
from gradgauge.case.prepared import PreparedCase
from gradgauge.errors import UsageError, summarise
from gradgauge.oracle.finding import Finding
from gradgauge.results import Cell
from gradgauge.runner.outcome import FaultLocation
from gradgauge.runner.verdict_builder import VerdictBuilder
from gradgauge.steps.call import Call
from gradgauge.watching.case_file import Moment, write_case
from gradgauge.watching.compilers import Compiler
from gradgauge.watching.ledger import PROBE
from gradgauge.watching.session import Session

_STEPS_KEPT = 64


class Tally:
    """`unchecked` is that of the `Schedule`."""

    def __init__(self, session: Session, compiler: Compiler, unchecked: Mapping[object, str]) -> None:
        self._session, self._compiler = session, compiler
        self.builder, self.device = VerdictBuilder(), "cpu"
        self._unchecked = unchecked
        self._name = ""
        self._steps: list[int] = []
        self._command: str | None = None

    def take_name(self) -> None:
        """Callables of one name are numbered by their first calls, whose order all ranks share."""
        if not self._name:
            names, name = self._session.names, self._compiler.name
            names[name] += 1
            self._name = name if names[name] == 1 else f"{name}_{names[name]}"

    def skip(self, call: Call, reason: str, *, quietly: bool) -> None:
        is_new = reason not in self.builder.skipped
        self.builder.skipped.append(reason)
        self.save()
        if is_new and self._session.warns_of_skips and not quietly:
            self._session.warn(f"gradgauge cannot judge {call.label} of {self._name}: {reason.rstrip('.')}.")

    def add_agreement(self, finding: Finding, call: Call, evidence: Evidence | None) -> None:
        """Only a step on which compiled code gave a usable gradient counts towards a pass."""
        builder = self.builder
        builder.add_finding(finding)
        if not finding.gradients:
            builder.skipped += ["no gradient came back from it"] * (call.mode is None)
            return
        builder.saw_gradient = True
        builder.add_evidence(evidence, "", agreed=True, needs_backward=False)
        if evidence is None or evidence.forward:
            builder.add_agreement(finding)
            self._steps += [int(call.label.split()[1])] * (call.mode is None)
        else:
            builder.skipped.append("it ran in eager")

    def add_fault(
        self, finding: Finding, prepared: PreparedCase, call: Call, earlier: Sequence[Moment]
    ) -> str:
        """Returns the warning."""
        assert finding.fault
        self.builder.add_finding(finding)
        self.builder.add_fault(finding.fault, call.label, call.label, FaultLocation(0, 0))
        sentence = f"a fault in {self._name}. On {call.label}, {finding.fault.sentence}."
        try:
            path = self._session.ledger().case_file(re.sub(r"\W+", "_", f"{self._name} {call.label}"))
            write_case(path, prepared, call, earlier, f"gradgauge watch found {sentence}")
        except Exception as error:
            self.builder.notes.append(advice := f"No case file could be written: {summarise(error)}")
        else:
            words = shlex.join([os.path.relpath(path), *self._compiler.flags(), "--probe", "first_order"])
            self._command, advice = f"gradgauge check {words}", f"For the cause: gradgauge explain {words}"
        return f"gradgauge found {sentence} {advice}"

    def save(self) -> None:
        if not (self._session.saves or self.builder.silent):
            return
        outcome, options = self.builder.outcome(), self._compiler.options
        findings: dict[str, Any] = dict(outcome.findings)
        findings["evidence"] |= {"steps": sorted(self._steps[-_STEPS_KEPT:])}
        missed = (
            f"Skipped: {x} recompiled, and no later call had its shapes." for x in self._unchecked.values()
        )
        findings["notes"] += tuple(missed)
        cell = Cell(
            scenario=self._name,
            backend=self._compiler.backend,
            params={"device": self.device, **({"options": options} if options else {})},
            probe=PROBE,
            verdict=outcome.verdict,
            detail=outcome.detail,
            command=self._command,
            **findings,
        )
        try:
            self._session.ledger().add(cell)
        except (OSError, UsageError) as error:
            self._session.warn(f"gradgauge cannot save its results. {error}")
