"""What a cell's calls have shown so far, and the verdict that follows."""

from dataclasses import dataclass, field, replace
from typing import Any

from gradgauge.backends.base import Evidence
from gradgauge.oracle.finding import Fault, Finding
from gradgauge.results import TensorError, Verdict
from gradgauge.runner.outcome import CellOutcome, FaultLocation

_TENSORS_KEPT = 16
_NOTES_KEPT = 12
_UNNAMED_LEAF = "eager's graph reaches a leaf that has no name. Hold it in a module, or pass it in"


@dataclass
class VerdictBuilder:
    silent: tuple[Verdict, str] | None = None
    loud: str | None = None
    location: FaultLocation | None = None
    agreed: int = 0
    compiled_all_series: int = 0
    saw_gradient: bool = False
    other_draws: bool = False
    unjudged_leaf: bool = False
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, TensorError] = field(default_factory=dict)
    call_seconds: list[tuple[str, float]] = field(default_factory=list)
    compile_seconds: float | None = None

    def add_finding(self, finding: Finding) -> None:
        self.notes += finding.notes
        self.other_draws |= finding.other_draws
        for tensor in finding.tensors:
            self.tensors[tensor.name] = max(tensor, self.tensors.get(tensor.name, tensor), key=_closeness)

    def add_fault(self, fault: Fault, where: str, location: FaultLocation) -> None:
        self.silent = fault.verdict, f"On {where}, {fault.sentence}."
        self.location = replace(location, kind=fault.item.kind.value, label=fault.item.label)

    def add_error(self, sentence: str, location: FaultLocation) -> None:
        if self.loud is None:
            self.loud, self.location = sentence, location

    def add_evidence(
        self, evidence: Evidence | None, series: str, *, agreed: bool, needs_backward: bool
    ) -> None:
        if evidence is None:
            self.evidence["values_only"] = True
            self.notes.append(
                "The backend offers no evidence that compiled code ran, so only values were judged."
            )
            self.compiled_all_series += agreed
            return
        for key, runs in (("forward", evidence.forward), ("backward", evidence.backward)):
            if runs is not None:
                self.evidence[key] = self.evidence.get(key, 0) + runs
        self.evidence = {**evidence.facts, **self.evidence}
        has_run = {"forward": evidence.forward > 0, "backward": not needs_backward or evidence.backward != 0}
        missing = next((part for part, ran in has_run.items() if not ran), None)
        if agreed and missing:
            self.notes.append(f"No compiled {missing} ran{f' ({series})' if series else ''}.")
        self.compiled_all_series += agreed and not missing

    def _decided(self) -> CellOutcome:
        if self.silent:
            return CellOutcome(*self.silent)
        if self.loud:
            return CellOutcome(Verdict.ERROR, self.loud)
        if self.unjudged_leaf:
            return CellOutcome.unjudged(_UNNAMED_LEAF)
        if not self.saw_gradient:
            lack = "eager gives no usable gradient; an argument or parameter must require grad"
            if self.other_draws:
                lack = (
                    "the backend draws its own random numbers, and its own forward cannot settle this probe"
                )
            return CellOutcome.unjudged(next(iter(self.skipped), lack))
        if not self.compiled_all_series:
            part = "backward" if self.evidence.get("forward") else "code"
            return CellOutcome(Verdict.NOT_COMPILED, f"The values agree, but no compiled {part} ran.")
        basis = ", judged on values only" if self.evidence.get("values_only") else ""
        skipped = f"; {len(self.skipped)} skipped" if self.skipped else ""
        return CellOutcome(Verdict.OK, f"{self.agreed} calls agree with eager{basis}{skipped}.")

    def outcome(self) -> CellOutcome:
        notes = [*(f"Skipped: {reason.rstrip('.')}." for reason in self.skipped), *self.notes]
        findings = {
            "notes": tuple(dict.fromkeys(notes))[:_NOTES_KEPT],
            "evidence": self.evidence,
            "tensors": tuple(sorted(self.tensors.values(), key=_closeness, reverse=True)[:_TENSORS_KEPT]),
            "call_seconds": tuple(self.call_seconds),
            "compile_seconds": self.compile_seconds,
        }
        return replace(
            self._decided(), findings=findings, location=self.location, other_draws=self.other_draws
        )


def _closeness(tensor: TensorError) -> float:
    return tensor.error / tensor.allowance
