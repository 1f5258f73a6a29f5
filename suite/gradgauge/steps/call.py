"""What a probe asks for, as data: series of calls, each made of steps."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch

from gradgauge.case import Inputs
from gradgauge.steps.changes import MoveValues, Overwrite, Replace, SetNumber
from gradgauge.steps.derivatives import Forward, Step, Transformed
from gradgauge.steps.transforms import Transform


@dataclass(frozen=True)
class Call:
    """A call, put identically to eager and to a backend.

    Attributes:
        label: For display only.
        about: The part of the model that it concerns. The label is the same for every model, and this is not.
        inputs: The case's own by default.
        requires_grad: The leaves that require grad; those of the case by default.
        training: The mode of every module; each one's own by default.
        mode: `no_grad` or `inference_mode`, around each forward.
        autocast: The device type and the dtype of an autocast around each forward.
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
    about: str = ""
    autocast: tuple[str, str] | None = None

    @property
    def is_change(self) -> bool:
        """Whether it only changes the model, for the calls that follow."""
        return all(isinstance(step, MoveValues | SetNumber | Replace) for step in self.steps)

    @property
    def is_misuse(self) -> bool:
        return any(isinstance(step, Overwrite) and step.misuse for step in self.steps)

    @property
    def forward_only(self) -> "Call":
        """Without the steps after its first forward."""
        ends = (n for n, step in enumerate(self.steps, 1) if isinstance(step, Forward | Transformed))
        return replace(self, steps=self.steps[: next(ends, None)])

    @property
    def is_first_order(self) -> bool:
        """Whether all that it observes are results, and their first derivatives by a backward."""
        return not any(isinstance(s, Transformed) or getattr(s, "create_graph", False) for s in self.steps)

    def grad_mode(self) -> AbstractContextManager[object]:
        if self.autocast:
            return torch.autocast(self.autocast[0], getattr(torch, self.autocast[1]))
        return getattr(torch, self.mode or "enable_grad")()

    def mode_source(self) -> str | None:
        if self.autocast:
            return "torch.autocast({!r}, torch.{})".format(*self.autocast)
        return f"torch.{self.mode}()" if self.mode else None


@dataclass(frozen=True)
class Series:
    """Calls to one compiled object, which is compiled on the first of them.

    Attributes:
        reloads: The calls go to a copy that was saved, and loaded in another process.
        caveat: What these calls leave out, for the cell's notes.
        doubts_eager: They hold eager against itself, so they fit no other backend, and an error is a refusal.
        meets_cache: The graphs that the user's compile cache holds for the case are judged too.
    """

    calls: Sequence[Call]
    label: str = ""
    transform: Transform | None = None
    reloads: bool = False
    caveat: str | None = None
    doubts_eager: bool = False
    meets_cache: bool = False
