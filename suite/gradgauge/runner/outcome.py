"""The verdict and details that a worker returns for one cell. Nothing here imports torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gradgauge.results import Verdict
from gradgauge.results.rows import BASELINE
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
class CellOutcome:
    """A verdict and its sentence.

    Attributes:
        findings: The further fields of the cell.
        other_draws: The backend draws other random numbers than eager.
    """

    verdict: Verdict
    detail: str = ""
    findings: Mapping[str, Any] = field(default_factory=dict)
    location: FaultLocation | None = None
    other_draws: bool = False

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
