"""What a call shows."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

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


@dataclass
class Observation:
    """What a call showed, up to its error if it raised.

    Attributes:
        returned: Whether the forward came back.
        generator_state: Where the call left the random generators, if it drew from them.
        differentiable: The results of the latest forward that a backward starts from.
        strays: The leaves in its autograd graph that have no name, by `id`.
    """

    values: dict[Item, Any] = field(default_factory=dict)
    requires_grad: dict[Item, bool] = field(default_factory=dict)
    error: Exception | None = None
    returned: bool = False
    generator_state: bytes | None = None
    seconds: float = 0.0
    differentiable: list[str] = field(default_factory=list)
    strays: dict[int, Tensor] = field(default_factory=dict)

    def of_kind(self, kind: ValueKind) -> dict[Item, Any]:
        return {item: value for item, value in self.values.items() if item.kind is kind}
