"""What a cell's calls have shown so far, and the verdict that follows."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from gradgauge.backends.base import Evidence
from gradgauge.oracle.basis import GROSS, Basis
from gradgauge.oracle.finding import Fault, Finding
from gradgauge.results import TensorError, Verdict
from gradgauge.results.rows import EAGER_IS_WRONG, KNOWN_FAULT
from gradgauge.runner.outcome import CellFault, CellOutcome, FaultLocation

_TENSORS_KEPT = 16
_NOTES_KEPT = 16
_NAMES_KEPT = 3
_FALLBACKS = {
    "code": "the backend left every op to PyTorch",
    "backward": "the backend left the derivatives to autograd, as it does for views",
}
_UNNAMED_LEAF = "eager's graph reaches a leaf that has no name. Hold it in a module, or pass it in"


@dataclass
class VerdictBuilder:
    """With `goes_on`, a cell is judged to its end, and not only up to its first silent fault."""

    goes_on: bool = False
    faults: list[CellFault] = field(default_factory=list)
    agreed: int = 0
    compiled_all_series: int = 0
    saw_gradient: bool = False
    other_draws: bool = False
    unjudged_leaf: bool = False
    unfit: str | None = None
    doubts_eager: bool = False
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, TensorError] = field(default_factory=dict)
    call_seconds: list[tuple[str, float]] = field(default_factory=list)
    compile_seconds: float | None = None
    basis: Basis = field(default_factory=Basis)
    fallback: str | None = None

    @property
    def silent(self) -> list[CellFault]:
        return [fault for fault in self.faults if fault.verdict.is_silent_fault]

    @property
    def is_over(self) -> bool:
        """A known fault of torch's must not hide one of the model's."""
        has_fault = any(not fault.is_torchs for fault in self.silent)
        return (has_fault and not self.goes_on) or bool(self.unfit)

    def add_agreement(self, finding: Finding) -> None:
        self.agreed += 1
        self.saw_gradient |= finding.gradients > 0

    def add_finding(self, finding: Finding) -> None:
        self.notes += finding.notes
        self.other_draws |= finding.other_draws
        for tensor in finding.tensors:
            self.tensors[tensor.name] = max(tensor, self.tensors.get(tensor.name, tensor), key=_closeness)

    def add_fault(self, fault: Fault, where: str, title: str, location: FaultLocation) -> None:
        place = replace(location, kind=fault.item.kind.value, label=fault.item.label)
        tensors = tuple(dict.fromkeys(item.name for item in (fault.item, *fault.values)))
        sentence = f"On {where}, {fault.sentence}."
        self.faults.append(CellFault(fault.verdict, sentence, title, tensors, place, fault.is_torchs))

    def add_eagers_fault(self, fault: Fault, where: str, room: float, autocast: object) -> None:
        """A difference in which finite differences side with the backend."""
        sentence = (
            f"On {where}, finite differences refute eager, and agree with the backend on {fault.item.label}."
        )
        self.evidence.setdefault(EAGER_IS_WRONG, sentence)
        self.saw_gradient = True
        for item in fault.values:
            self.tensors.pop(item.label, None)
            self.basis.add(item.leaf or item.label, room, "it is held to finite differences", autocast)

    def add_error(self, sentence: str, title: str, location: FaultLocation) -> None:
        self.faults.append(CellFault(Verdict.ERROR, sentence, title, location=location))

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
            self.fallback = self.fallback or evidence.fallback
            self.notes.append(f"No compiled {missing} ran{f' ({series})' if series else ''}.")
        self.compiled_all_series += agreed and not missing

    def _decided(self) -> CellOutcome:
        if gravest := min(self.silent or self.faults, key=lambda fault: fault.is_torchs, default=None):
            evidence: dict[str, Any] = {"faulty_call": gravest.call}
            evidence["faults"] = [each.as_evidence() for each in self.faults]
            evidence |= {"judged_past_faults": True} if self.goes_on else {}
            if known := next((fault for fault in self.faults if fault.is_torchs), None):
                evidence[KNOWN_FAULT] = known.sentence
            return CellOutcome(gravest.verdict, gravest.sentence, evidence, gravest.location)
        if self.unfit or self.unjudged_leaf:
            return CellOutcome.unjudged(self.unfit or _UNNAMED_LEAF)
        if far_off := [name for name in self.basis.left_out if name in self.basis.far_off]:
            return CellOutcome(
                Verdict.INCONCLUSIVE,
                f"The gradient for {far_off[0]} is over {GROSS:.0%} from eager's, but rounding could explain "
                "that. Check the case in float64, or at better conditioned values.",
            )
        if not self.saw_gradient:
            lack = "eager gives no usable gradient; an argument or parameter must require grad"
            reasons = self.skipped
            for name, why in list(self.basis.left_out.items())[:1]:
                reasons = [f"there is no usable gradient for {name}, since {why}"]
            if self.other_draws:
                lack = (
                    "the backend draws its own random numbers, and its own forward cannot settle this probe"
                )
            return CellOutcome.unjudged(next(iter(reasons), lack))
        if not self.compiled_all_series:
            part = "backward" if self.evidence.get("forward") else "code"
            why = self.fallback or _FALLBACKS[part]
            return CellOutcome(Verdict.NOT_COMPILED, f"The values agree, but no compiled {part} ran: {why}.")
        if not self.basis.judged:
            reasons = [f"the gradient for {name}, since {why}" for name, why in self.basis.left_out.items()]
            return CellOutcome.unjudged(
                f"no error would show in {next(iter(reasons), 'any gradient')}. "
                "Give the case other values, or another loss"
            )
        values_only = ", judged on values only" if self.evidence.get("values_only") else ""
        skipped = f"; {len(self.skipped)} skipped" if self.skipped else ""
        agree = "agree" if self.doubts_eager else "agree with eager"
        if sentence := self.evidence.get(EAGER_IS_WRONG):
            agree, skipped = "are right", f"{skipped}, and eager is not. {sentence.rstrip('.')}"
        return CellOutcome(
            Verdict.OK, f"{self.agreed} calls {agree}{values_only}{skipped}. {self._rests_on()}"
        )

    def _rests_on(self) -> str:
        judged, left_out, error = len(self.basis.judged), len(self.basis.left_out), self.basis.smallest_error
        caught = f"; an error of {100 * error:.3g}% in any would have been caught" if error else ""
        coarse = f" The coarsest is {self.basis.coarsest}." if self.basis.coarsest else ""
        return f"Tensors judged: {judged}{f', left out: {left_out}' if left_out else ''}{caught}.{coarse}"

    def _left_out(self) -> Iterator[str]:
        left_out = self.basis.left_out
        for why in dict.fromkeys(left_out.values()):
            names = [name for name in left_out if left_out[name] == why]
            more = f" and {len(names) - _NAMES_KEPT} more" if names[_NAMES_KEPT:] else ""
            yield f"Left out: {', '.join(names[:_NAMES_KEPT])}{more}, since {why}."

    def outcome(self) -> CellOutcome:
        decided = self._decided()
        evidence = {**self.evidence, **(decided.findings or self.basis.as_evidence())}
        notes = [
            *(() if decided.verdict.is_fault else self._left_out()),
            *list(dict.fromkeys(f"Skipped: {reason.rstrip('.')}." for reason in self.skipped))[
                : _NOTES_KEPT // 2
            ],
            *self.notes,
        ]
        findings = {
            "notes": tuple(dict.fromkeys(notes))[:_NOTES_KEPT],
            "evidence": evidence,
            "tensors": tuple(sorted(self.tensors.values(), key=_closeness, reverse=True)[:_TENSORS_KEPT]),
            "call_seconds": tuple(self.call_seconds),
            "compile_seconds": self.compile_seconds,
        }
        return replace(
            decided, findings=findings, other_draws=self.other_draws, at_first_call=self.basis.at_first_call
        )


def _closeness(tensor: TensorError) -> float:
    return tensor.error / tensor.allowance
