"""The step that doubts eager: one of its derivatives against finite differences."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradgauge.base.compat import TorchDispatchMode
from gradgauge.base.objects import pytree
from gradgauge.base.util.seeding import seed_everything
from gradgauge.steps.derivatives import Step
from gradgauge.steps.frame import Frame
from gradgauge.steps.observation import Item, Slope, ValueKind
from gradgauge.steps.plain_ops import PlainOps
from gradgauge.steps.spelling import Spelling, indented
from gradgauge.steps.standalone import has_gradients, only
from gradgauge.steps.standalone.differences import cross_check, finite_at_point
from gradgauge.steps.standalone.stops import FrozenStops

# A kink just beside the point can mislead at every step length, but not at several points.
_POINTS = 3
_COARSE = 1e-4
_ORDINALS = ("", "second ", "third ")
_MODES = {"R": "reverse", "F": "forward"}


class _StayingWide(TorchDispatchMode):
    """Drops casts from float64 to float32, as a language model makes them for its norms and its loss."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_cast = op is torch.ops.aten._to_copy.default and kwargs.get("dtype") is torch.float32
        return op(*args, **({**kwargs, "dtype": torch.float64} if is_cast else kwargs))


@dataclass(frozen=True)
class CrossCheck(Step):
    """`modes` has R for reverse and F for forward mode, innermost first. `widens` runs it in float64.

    With `at_point`, it asks only whether the derivative is finite at the case's own values.
    """

    modes: str
    wrt: tuple[str, ...]
    widens: bool
    label: str
    at_point: bool = False

    @property
    def order(self) -> str:
        modes = " over ".join(_MODES[mode] for mode in reversed(self.modes))
        return f"{_ORDINALS[len(self.modes) - 1]}derivative in {modes} mode"

    def run(self, frame: Frame) -> None:
        leaves, loss = only(frame.setup.targets, self.wrt), frame.model_copy.loss

        ops: AbstractContextManager[object] = nullcontext()

        def forward(moved: dict[str, Tensor]) -> dict[str, Tensor]:
            seed_everything(frame.seed)
            with ops:
                result = frame.evaluate(frame.fn, frame.setup.arguments(moved))
                found = pytree.tensors(loss(result) if loss else result)
            return {str(n): y for n, y in enumerate(found) if has_gradients(y)}

        if self.at_point:
            slope = Slope(*finite_at_point(self.modes, forward, leaves, frame.setup.leaves))
            frame.seen.slopes[Item(ValueKind.GRADIENT, self.label)] = slope
            return

        def slope_at(turn: int, widens: bool, epsilon: float = 0.0) -> Slope:
            stops, tensors = FrozenStops(frame.modules.values()), frame.setup.leaves
            try:
                return Slope(*cross_check(self.modes, forward, leaves, tensors, stops, widens, turn, epsilon))
            finally:  # the choice of later calls needs them, even if this derivative is refused
                frame.seen.stops = list(stops.found)

        def are_steps_too_long(turn: int) -> bool:
            """Float32's steps can all stride over a fast wave. They then mislead in float64 too."""
            with suppress(Exception):  # a fused kernel may have no float64
                coarse = slope_at(turn, True, torch.finfo(torch.float32).eps)
                return coarse.outcome == "refutes" and slope_at(turn, True).outcome != "refutes"
            return False

        def settled() -> Slope:
            for turn in range(_POINTS):
                slope = slope_at(turn, self.widens)
                if slope.outcome == "refutes" and not self.widens and are_steps_too_long(turn):
                    slope = slope._replace(outcome="unsure")
                if slope.outcome != "refutes":
                    break
            return slope

        slope = settled()
        if self.widens and self.modes == "R" and slope.outcome != "refutes" and slope.room > _COARSE:
            with suppress(Exception), _StayingWide():
                slope = again if (again := settled()).outcome != "unsure" else slope
        if slope.outcome == "refutes" and self.modes != "R":
            ops = plain = PlainOps()
            with suppress(Exception):
                if (again := settled()).outcome == "agrees":
                    slope = slope._replace(known_ops=tuple(plain.found))
                elif again.outcome == "refutes":  # the model has a fault of its own
                    slope = again
        frame.seen.slopes[Item(ValueKind.GRADIENT, self.label)] = slope

    def source(self, spelling: Spelling) -> Iterator[str]:
        result = f"run({spelling.arguments})"
        result = f"given.loss({result})" if spelling.has_loss else result
        tensors = ", ".join(f"{each.label!r}: {each.name}" for each in spelling.inputs)
        yield f"tensors = {{**state(model, run), {tensors}}}"
        yield "def forward(moved):"
        yield from indented(
            [
                "seed_all(torch.initial_seed())",
                *(f"{x.name} = moved.get({x.label!r}, tensors[{x.label!r}])" for x in spelling.inputs),
                *spelling.derived,
                f"found = enumerate(tensors_in({result}))",
                "return {str(n): y for n, y in found if has_gradients(y)}",
            ]
        )
        yield f"leaves, stops = only(wrt, {list(self.wrt)!r}), FrozenStops(submodules(model).values())"
        if self.at_point:
            yield f"found = finite_at_point({self.modes!r}, forward, leaves, tensors)"
        else:
            yield f"found = cross_check({self.modes!r}, forward, leaves, tensors, stops, {self.widens}, 0)"
        yield "# The reference gives the slope by finite differences, and the other side by autograd."
        yield f'seen["gradient", {self.label!r}] = torch.tensor(found[1 + IS_REFERENCE], dtype=torch.float64)'
