"""Where a backend's derivative differs from eager's, finite differences say whether the backend is right.

They alone are no specification, since a `detach` or a custom backward differs from them on purpose. So eager
must also fail the check of `consistency`, which allows for stops, and its graph must be torch's own.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.base.objects.graph import is_reentrant_checkpoint, nodes_under
from gradgauge.oracle.arithmetic import Float64, widen
from gradgauge.oracle.finding import Fault
from gradgauge.oracle.reference import Answer, Reference
from gradgauge.steps.call import Call
from gradgauge.steps.cross_check import CrossCheck
from gradgauge.steps.derivatives import FORWARD_AND_BACKWARD, Backward, Grad, Step
from gradgauge.steps.frame import Frame
from gradgauge.steps.interpreter import PLAIN, Variation
from gradgauge.steps.observation import Item, Observation, ValueKind
from gradgauge.steps.standalone import changed_tensor, only
from gradgauge.steps.standalone.differences import direction_for, inner_product
from gradgauge.steps.transforms import Transform

_STEP = 1e-6
_ROOM, _ROOM_IN_HALF = 1e-3, 5e-2


class _NotTorchs(Exception):
    """Part of the derivative is the user's own, and is therefore meant as it is."""


@dataclass(frozen=True)
class _Objective(Step):
    """In place of a step that differentiates, the sum whose gradient that step would take."""

    step: Any

    def run(self, frame: Frame) -> None:
        results = only(frame.variables[self.step.of], getattr(self.step, "outputs", None))
        for node in nodes_under(results.values()):
            is_custom = (
                isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name()
            )
            if is_custom and not is_reentrant_checkpoint(node):
                raise _NotTorchs
        cotangents = frame.cotangents_for(self.step.of, results)
        if change := getattr(self.step, "change", None):
            cotangents = [changed_tensor(each, change) for each in cotangents]
        item = Item(ValueKind.OUTPUT, getattr(self.step, "what", "gradient"))
        total = inner_product(results, dict(zip(results, cotangents, strict=True)))[0]
        frame.seen.values[item] = frame.seen.values.get(item, 0.0) + total
        if getattr(self.step, "create_graph", False):
            self.step.run(frame)


def _objectives(call: Call) -> Call:
    steps = (_Objective(step) if isinstance(step, Backward | Grad) else step for step in call.steps)
    return replace(call, steps=tuple(steps), autocast=None)


def backend_is_true(
    answer: Answer, seen: Observation, fault: Fault, transform: Transform | None
) -> float | None:
    """If so, the relative error of the backend's that would have shown."""
    got = {item: seen.values.get(item) for item in fault.values}
    if not got or not all(x.kind is ValueKind.GRADIENT and isinstance(y, Tensor) for x, y in got.items()):
        return None
    tensors: dict[Item, Any] = got
    is_half = answer.call.autocast or any(y.element_size() <= 2 for y in tensors.values())
    room, prepared = _ROOM_IN_HALF if is_half else _ROOM, answer.interpreter.prepared
    # Widening each op reaches the function's own casts too, but allows no random draw.
    wide = Variation(convert=widen, around=Float64 if answer.in_float64() else nullcontext)
    ask: Callable[[Call], Observation]
    if transform is None:
        gaps, modes = _gradient_gaps(answer, tensors, wide), "R" if answer.call.is_first_order else "RR"
        wrt, ask = tuple(dict.fromkeys(item.leaf or "" for item in got)), partial(answer.replay, PLAIN)
    elif transform.name == "Tangents":
        gaps, modes = _tangent_gaps(answer, tensors, wide, transform), "F"
        wrt, ask = tuple(prepared.targets), lambda call: Reference(prepared).interpreter().run(call)
        if ask(_objectives(Call("", FORWARD_AND_BACKWARD))).error:
            return None
    else:
        return None
    if not (wrt and set(wrt) <= prepared.leaves.keys() and all(gap <= room for gap in gaps)):
        return None
    checks = CrossCheck(modes, wrt, True, ""), CrossCheck(modes, wrt, False, "", at_point=True)
    calls = (replace(answer.call, steps=(check,), autocast=None, mode=None) for check in checks)
    return room if any(x.outcome == "refutes" for call in calls for x in ask(call).slopes.values()) else None


def _gradient_gaps(answer: Answer, got: Mapping[Item, Tensor], wide: Variation) -> Iterator[float]:
    """For each backward of the call, and along two directions, how far it lies from the true slope."""

    def shift(leaves: dict[str, Tensor], distance: float) -> None:
        if not steps:
            steps.update({name: direction_for(leaves[name], name, turn) for name in gradients})
            # No tensor's error may hide behind another's larger gradient.
            sizes = {name: inner_product(gradients, {name: step})[1] for name, step in steps.items()}
            least = min(filter(None, sizes.values()), default=1.0)
            steps.update({name: steps[name] * (least / size) for name, size in sizes.items() if size})
        for name, step in steps.items():
            leaves[name] += distance * step

    for what in {item.label.removeprefix("the ").removesuffix(f" for {item.leaf}") for item in got}:
        gradients = {x.leaf or "": y for x, y in got.items() if x.label == f"the {what} for {x.leaf}"}
        for turn in range(2):  # noqa: B007
            steps: dict[str, Tensor] = {}
            ends = (replace(wide, adjust=partial(shift, distance=way * _STEP)) for way in (1, -1))
            ahead, behind = (answer.replay(end, _objectives(answer.call)) for end in ends)
            if ahead.error or behind.error or (item := Item(ValueKind.OUTPUT, what)) not in ahead.values:
                yield torch.inf
                return
            claimed, scale = inner_product(gradients, steps)
            yield abs(claimed - (ahead.values[item] - behind.values[item]) / (2 * _STEP)) / (scale or 1e-300)


def _tangent_gaps(
    answer: Answer, got: Mapping[Item, Tensor], wide: Variation, transform: Transform
) -> Iterator[float]:
    by_differences = replace(transform, name="TangentsByDifferences", options=(("step", _STEP),))
    true = Reference(answer.interpreter.prepared, by_differences).interpreter(widen).run(answer.call, wide)
    for item, tangent in got.items():
        wanted = true.values.get(item)
        is_alike = isinstance(wanted, Tensor) and wanted.shape == tangent.shape
        yield (
            float((tangent - wanted).norm() / wanted.norm()) if is_alike and wanted is not None else torch.inf
        )
