"""A reproducer as plain values: small enough to send to a worker, and easy to make smaller."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch

from gradgauge.backends.recipe import Recipe
from gradgauge.diagnosis.repro.source.listing import Listing, words
from gradgauge.steps.changes import SetNumber
from gradgauge.steps.derivatives import Forward, Step
from gradgauge.steps.spelling import Input
from gradgauge.steps.transforms import Transform

# A value in a script: its kind, which may also be `requires_grad` or `error`, and its name.
ValueKey = tuple[str, str]
ERROR = ("error", "error")


@dataclass(frozen=True, eq=False)
class ArgumentSource:
    """The arguments of a call, as expressions over the inputs and over what is `derived` from them."""

    inputs: tuple[Input, ...]
    args: tuple[str, ...]
    kwargs: Mapping[str, str] = field(default_factory=dict)
    derived: tuple[str, ...] = ()

    @property
    def expressions(self) -> str:
        return " ".join([*self.args, *self.kwargs.values(), *self.derived])

    def without_unused(self) -> "ArgumentSource":
        used = words(self.expressions)
        used |= words(" ".join(each.made_by or "" for each in self.inputs if each.name in used))
        return replace(self, inputs=tuple(each for each in self.inputs if each.name in used))


@dataclass(frozen=True)
class ScriptCall:
    """One call. `wanted` are the tensors that require grad, and `targets` those whose gradients are taken."""

    label: str
    example: int
    steps: tuple[Step, ...]
    wanted: tuple[str, ...]
    targets: tuple[str, ...]
    training: bool | None = None
    mode: str | None = None
    is_change: bool = False


@dataclass(frozen=True)
class ScriptSeries:
    """Calls to one compiled object."""

    calls: tuple[ScriptCall, ...]
    transform: Transform | None = None


@dataclass(frozen=True)
class FailingValue:
    """The value in the last call that shows the fault, and how far it may differ."""

    key: ValueKey
    tolerance: float


@dataclass(frozen=True, eq=False)
class ReproSpec:
    """Everything that a script is written from.

    Attributes:
        model: An expression for the callable, or with `is_case`, for what the case function returns.
        shortcut: An expression for the callable that does not run the case function.
        holders: Expressions for the modules and tensors that the callable uses, by name.
        places: For each number that a step sets, the left side of that assignment.
        as_given: The tensors that require grad in the user's own case.
        has_loss: The case's loss follows each forward.
        adapted: A tracer gets the model through a wrapper that takes and returns only tensors.
        apart: Each side runs in its own process.
        time_limit: The seconds that the compiled side gets, where its hanging is the fault.
        failing: None compares every value of every call, but for the differences that are `allowed`.
    """

    source: Listing
    model: str
    examples: tuple[ArgumentSource, ...]
    series: tuple[ScriptSeries, ...]
    recipe: Recipe
    as_given: tuple[str, ...]
    is_case: bool = True
    shortcut: str | None = None
    holders: Mapping[str, str] = field(default_factory=dict)
    places: Mapping[str, str] = field(default_factory=dict)
    has_loss: bool = False
    reloads: bool = False
    adapted: bool = False
    apart: bool = True
    seed: int = 0
    placement: str = ""
    default_dtype: torch.dtype = torch.float32
    time_limit: float | None = None
    failing: FailingValue | None = None
    allowed: Mapping[tuple[int, int, ValueKey], float] = field(default_factory=dict)

    @property
    def calls(self) -> list[ScriptCall]:
        return [call for series in self.series for call in series.calls]

    @property
    def inputs(self) -> list[Input]:
        return [each for example in self.examples for each in example.inputs]

    def with_calls(self, calls: list[ScriptCall]) -> "ReproSpec":
        """The first series with other calls, and only the examples that they use."""
        used = list(dict.fromkeys(call.example for call in calls))
        renumbered = tuple(replace(call, example=used.index(call.example)) for call in calls)
        examples = tuple(self.examples[index] for index in used)
        return replace(self, examples=examples, series=(replace(self.series[0], calls=renumbered),))

    @property
    def needs_given(self) -> bool:
        """Whether the script needs more of the case than its callable."""
        steps = (step for call in self.calls for step in call.steps)
        if any(isinstance(step, Forward) and step.asks_plain_function for step in steps):
            return True
        return self.has_loss or any("given." in expression for expression in self._expressions())

    def tidy(self, *, effects: bool = True) -> "ReproSpec":
        """Without the source that nothing needs."""
        roots = words(" ".join([self.model, *self._expressions(), self.recipe.compile]))
        return replace(
            self, source=self.source.pruned(roots | {"Case"} if self.needs_given else roots, effects=effects)
        )

    def _expressions(self) -> Iterator[str]:
        yield from self.holders.values()
        steps = (step for call in self.calls for step in call.steps)
        yield from (self.places.get(step.name, "") for step in steps if isinstance(step, SetNumber))
        yield from (example.expressions for example in self.examples)
        yield from (each.made_by for each in self.inputs if each.made_by)
