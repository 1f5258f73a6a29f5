"""What a step needs to know in order to print itself in a reproducer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Input:
    """A leaf tensor.

    Attributes:
        name: Its variable in the script.
        label: Its name in sentences, and in the steps' lists; empty for memory that others share.
        data: Its values, on the CPU.
        made_by: An expression that stands in for writing `data` out.
        batch_dim: Where it holds independent samples.
    """

    name: str
    label: str
    data: Tensor
    device: str = "cpu"
    made_by: str | None = None
    batch_dim: int | None = None


@dataclass(frozen=True)
class Spelling:
    """A call's arguments as source. A step's lines may also use `model`, `run`, `wrt` and `seen`.

    Attributes:
        inputs: The leaves among the arguments.
        derived: The statements that make the other tensors from those.
        arguments: What stands between a call's parentheses.
        pair: The same as a tuple and a dict.
        mode: The context manager around each forward.
        holds_state: Whether the script has `holders(model)`.
        keeps_arguments: Whether a forward must leave its arguments in `args` and `kwargs`, and its result.
        places: For each number that a step sets, the left side of that assignment.
    """

    inputs: Sequence[Input]
    derived: Sequence[str]
    arguments: str
    pair: str
    mode: str | None = None
    has_loss: bool = False
    holds_state: bool = False
    keeps_arguments: bool = False
    places: Mapping[str, str] = field(default_factory=dict)

    @property
    def names(self) -> str:
        return ", ".join(each.name for each in self.inputs)


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def within(context: str | None, lines: list[str]) -> list[str]:
    return [f"with {context}:", *indented(lines)] if context else lines


def dictionary(entries: Iterable[tuple[str, str]], *more: str) -> str:
    return "{" + ", ".join([*(f"{key!r}: {value}" for key, value in entries), *more]) + "}"
