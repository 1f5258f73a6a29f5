"""What a probe asks for, as data: series of calls, each made of steps."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from gradgauge.case import Inputs
from gradgauge.steps.derivatives import Forward, Step, Transformed
from gradgauge.steps.transforms import Transform


@dataclass(frozen=True)
class Call:
    """A call, put identically to eager and to a backend.

    Attributes:
        label: For display only.
        inputs: The case's own by default.
        requires_grad: The leaves that require grad; those of the case by default.
        training: The mode of every module; each one's own by default.
        mode: `no_grad` or `inference_mode`, around each forward.
        invented: The inputs are not the user's, so a NaN from eager means that they do not fit.
    """

    label: str
    steps: tuple[Step, ...] = (Forward(),)
    inputs: Inputs | None = None
    requires_grad: frozenset[str] | None = None
    training: bool | None = None
    mode: str | None = None
    invented: bool = False
    seed: int = 0

    @property
    def is_first_order(self) -> bool:
        """Whether all that it observes are results, and their first derivatives by a backward."""
        return not any(isinstance(s, Transformed) or getattr(s, "create_graph", False) for s in self.steps)

    def grad_mode(self) -> AbstractContextManager[object]:
        return getattr(torch, self.mode or "enable_grad")()

    def mode_source(self) -> str | None:
        return f"torch.{self.mode}()" if self.mode else None


@dataclass(frozen=True)
class Series:
    """Calls to one compiled object, which is compiled on the first of them.

    Attributes:
        reloads: The calls go to a copy that was saved, and loaded in another process.
        caveat: What these calls leave out, for the cell's notes.
    """

    calls: Sequence[Call]
    label: str = ""
    transform: Transform | None = None
    reloads: bool = False
    caveat: str | None = None
