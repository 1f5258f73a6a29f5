"""The verdict and details that a worker returns for one cell. Nothing here imports torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gradgauge.results import Cell, Verdict
from gradgauge.results.rows import BASELINE, NAN
from gradgauge.runner.worker import Failed, Refused


@dataclass(frozen=True)
class FaultLocation:
    """The calls that led to a fault, counted from zero, for whoever reproduces it.

    Attributes:
        kind: That of the value which shows the fault, or `error`.
        label: The value's name, or the error's type.
        in_own_blocks: The backend compiled only the blocks that the case itself compiles.
    """

    series: int
    call: int
    kind: str = "error"
    label: str = ""
    in_own_blocks: bool = False


@dataclass(frozen=True)
class CellFault:
    """One fault of a cell. `tensors` names all that differ in this way on that call."""

    verdict: Verdict
    sentence: str
    call: str | None = None
    tensors: tuple[str, ...] = ()
    location: FaultLocation | None = None
    is_torchs: bool = False

    def as_evidence(self) -> dict[str, Any]:
        found = {"verdict": self.verdict.value, "sentence": self.sentence, "call": self.call}
        return {**found, "tensors": list(self.tensors)}

    @classmethod
    def all_of(cls, cell: Cell) -> list["CellFault"]:
        """In the order of its calls. A cell that is no pass for another reason counts as one."""
        listed = [
            cls(Verdict(each["verdict"]), each["sentence"], each["call"], tuple(each["tensors"]))
            for each in cell.evidence.get("faults", ())
        ]
        whole = cls(cell.verdict, cell.detail, cell.evidence.get("faulty_call"))
        return [] if cell.verdict is Verdict.OK else listed or [whole]


@dataclass(frozen=True)
class CellOutcome:
    """A verdict and its sentence.

    Attributes:
        findings: The further fields of the cell.
        other_draws: The backend draws other random numbers than eager.
        at_first_call: That of the `Basis`, for the case's other cells.
    """

    verdict: Verdict
    detail: str = ""
    findings: Mapping[str, Any] = field(default_factory=dict)
    location: FaultLocation | None = None
    other_draws: bool = False
    at_first_call: Mapping[str, tuple[float, bool]] = field(default_factory=dict)

    def _with_evidence(self, **more: Any) -> "CellOutcome":
        evidence = {**self.findings.get("evidence", {}), **more}
        return replace(self, findings={**self.findings, "evidence": evidence})

    def ending_in(self, failure: "CellOutcome") -> "CellOutcome":
        """This cell, where judging on past its silent fault ended in that failure."""
        if not self.verdict.is_silent_fault:
            return self
        last = CellFault(failure.verdict, failure.detail).as_evidence()
        return self._with_evidence(faults=[*self.findings["evidence"].get("faults", ()), last])

    def beside_nan(self, sentence: str | None, doubts_eager: bool) -> "CellOutcome":
        """Agreeing with a gradient that holds NaN is no pass."""
        if sentence is None:
            return self
        marked = self._with_evidence(**{NAN: sentence})
        if self.verdict not in (Verdict.OK, Verdict.INCONCLUSIVE):
            return marked
        if doubts_eager:
            return replace(marked, verdict=Verdict.WRONG, detail=sentence)
        rest = "The other values agree." if self.verdict is Verdict.OK else self.detail
        return replace(marked, verdict=Verdict.INCONCLUSIVE, detail=f"{sentence} {rest}")

    @classmethod
    def unjudged(cls, reason: str) -> "CellOutcome":
        return cls(Verdict.INCONCLUSIVE, f"Nothing could be judged: {reason.rstrip('.')}.")

    @classmethod
    def on(cls, failure: Failed | Refused) -> "CellOutcome":
        if isinstance(failure, Refused):
            return cls(Verdict.ERROR, failure.message)
        return cls(Verdict(failure.kind), failure.sentence)

    @classmethod
    def on_eagers(cls, failure: Failed, backend: str) -> "CellOutcome":
        """A failure of eager leaves any other backend without a reference, and says nothing against it."""
        if backend == BASELINE:
            return cls.on(failure)
        return cls.unjudged(failure.sentence[0].lower() + failure.sentence[1:])
