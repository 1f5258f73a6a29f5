"""One call as a probe describes it, and what it shows."""

import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol

import torch
from torch import Tensor

from gradgauge.case import Inputs


class ValueKind(Enum):
    OUTPUT = "output"
    GRADIENT = "gradient"
    STATE = "state"


@dataclass(frozen=True)
class Item:
    """A value that a call shows. `label` is its name in a sentence; a gradient also names its `leaf`."""

    kind: ValueKind
    label: str
    leaf: str | None = None


@dataclass
class Observation:
    """What a call showed, up to its error if it raised.

    Attributes:
        returned: Whether the forward came back.
        generator_state: Where the call left the random generators, if it drew from them.
    """

    values: dict[Item, Any] = field(default_factory=dict)
    requires_grad: dict[Item, bool] = field(default_factory=dict)
    error: Exception | None = None
    returned: bool = False
    generator_state: bytes | None = None
    seconds: float = 0.0

    def of_kind(self, kind: ValueKind) -> dict[Item, Any]:
        return {item: value for item, value in self.values.items() if item.kind is kind}


class Tape(Protocol):
    """What a way of differentiating may use."""

    targets: dict[str, Tensor]

    def evaluate(self) -> Any:
        """Call the function, and return its result unjudged."""

    def forward(self) -> dict[str, Tensor]:
        """Call the function, and return the results that require grad."""

    def cotangent(self, name: str, like: Tensor) -> Tensor: ...

    def record(self, what: str, target: str, gradient: Tensor | None) -> None: ...


def forward_only(tape: Tape) -> None:
    tape.forward()


@dataclass(frozen=True)
class Call:
    """A call, put identically to eager and to a backend.

    Attributes:
        inputs: The case's own by default.
        requires_grad: The leaves that require grad; those of the case by default.
        training: The mode of every module; each one's own by default.
        invented: The inputs are not the user's, so a NaN from eager means that they do not fit.
        has_plain_gradients: What it records are first derivatives of the forward's results.
    """

    label: str
    differentiate: Callable[[Tape], None] = forward_only
    inputs: Inputs | None = None
    requires_grad: frozenset[str] | None = None
    training: bool | None = None
    grad_mode: Callable[[], AbstractContextManager[object]] = torch.enable_grad
    invented: bool = False
    has_plain_gradients: bool = True
    seed: int = 0


def seeded(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(repr(parts).encode()))


def cotangent(seed: int, name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Random signs and sizes from 0.5 to 1.5: no element is muted, and no two are interchangeable."""
    real = torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32
    size = (*shape, 2) if dtype.is_complex else shape
    draws = torch.empty(size, dtype=real, device="cpu").uniform_(-1, 1, generator=seeded(seed, name))
    draws += torch.copysign(draws.new_tensor(0.5), draws)
    return (torch.view_as_complex(draws) if dtype.is_complex else draws).to(dtype)
