"""What a call shows."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from torch import Tensor

from gradgauge.base.objects import pytree


class ValueKind(Enum):
    OUTPUT = "output"
    GRADIENT = "gradient"
    STATE = "state"


@dataclass(frozen=True)
class Item:
    """A value that a call shows. `label` is its name in a sentence; a gradient also names its `leaf`.

    The `root` of an output is `output`, `loss`, or the place in which the function left it.
    """

    kind: ValueKind
    label: str
    leaf: str | None = None
    suffix: str = field(default="", compare=False)
    root: str = field(default="", compare=False)

    @property
    def name(self) -> str:
        """The same on every call that shows this tensor, whichever forward or pass it comes from."""
        if self.kind is ValueKind.GRADIENT and self.leaf:
            return f"gradient for {self.leaf}"
        return self.leaf or self.label.removesuffix(self.suffix)


class Slope(NamedTuple):
    """`outcome` is "agrees", "refutes" or "unsure". A relative error above `room` would have shown.

    `known_ops` are ops of torch's with known faults, without which finite differences agree.
    """

    outcome: str
    claimed: float
    measured: float
    room: float
    known_ops: tuple[str, ...] = ()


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

    def show(self, result: Any, root: str, suffix: str = "") -> dict[str, Tensor]:
        """Observe a result. Returns its tensors that require grad."""
        differentiable = {}
        for name, leaf in pytree.named_leaves(result, root):
            item = Item(ValueKind.OUTPUT, name + suffix, suffix=suffix, root=root)
            if isinstance(leaf, Tensor):
                self.values[item] = leaf.detach().clone()
                self.requires_grad[item] = leaf.requires_grad
                if leaf.requires_grad:
                    differentiable[name] = leaf
            elif isinstance(leaf, numbers.Number | str | None):
                self.values[item] = leaf
        return differentiable

    def show_gradients(
        self, what: str, gradients: Mapping[str, Tensor | None], of_leaves: bool = True
    ) -> None:
        for target, gradient in gradients.items():
            item = Item(ValueKind.GRADIENT, f"the {what} for {target}", target if of_leaves else None)
            self.values[item] = None if gradient is None else gradient.detach()

    def of_kind(self, kind: ValueKind) -> dict[Item, Any]:
        return {item: value for item, value in self.values.items() if item.kind is kind}
