"""What a call shows."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from torch import Tensor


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


class Slope(NamedTuple):
    """`outcome` is "agrees", "refutes" or "unsure". A relative error above `room` would have shown."""

    outcome: str
    claimed: float
    measured: float
    room: float


@dataclass
class Observation:
    """What a call showed, up to its error if it raised.

    Attributes:
        returned: Whether the forward came back.
        generator_state: Where the call left the random generators, if it drew from them.
        differentiable: The results of the latest forward that a backward starts from.
        written: The tensors that the latest forward left in its arguments or modules, if a step looked.
        stepped: The parameters that an optimiser moved along a gradient.
        slopes: What finite differences said of eager's own derivatives.
        stops: The ops at which the function stops or replaces a gradient on purpose.
        strays: The leaves in its autograd graph that have no name, by `id`.
    """

    values: dict[Item, Any] = field(default_factory=dict)
    requires_grad: dict[Item, bool] = field(default_factory=dict)
    error: Exception | None = None
    returned: bool = False
    generator_state: bytes | None = None
    seconds: float = 0.0
    differentiable: list[str] = field(default_factory=list)
    written: list[str] = field(default_factory=list)
    stepped: set[str] = field(default_factory=set)
    slopes: dict[Item, Slope] = field(default_factory=dict)
    stops: list[str] = field(default_factory=list)
    strays: dict[int, Tensor] = field(default_factory=dict)

    def of_kind(self, kind: ValueKind) -> dict[Item, Any]:
        return {item: value for item, value in self.values.items() if item.kind is kind}
