"""Eager's own derivatives, against finite differences, other layouts and Case.reference."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from gradgauge.base import compat
from gradgauge.probes.context import GIVEN, NoAnswer, ProbeContext
from gradgauge.probes.layout import in_other_layouts
from gradgauge.steps.call import Call, Series
from gradgauge.steps.cross_check import CrossCheck
from gradgauge.steps.derivatives import Forward, Grad
from gradgauge.steps.observation import Observation, ValueKind

_MOST_GROUPS = 8
# R is reverse and F is forward mode, innermost first.
_WORDS = ("F", "RR", "RF", "FR", "FF", "RRR", "RRF", "RFR", "FRR", "RFF", "FRF", "FFR", "FFF")


def series(context: ProbeContext) -> Iterator[Series]:
    """A cell ends at its first fault, so what most people rely on comes first."""
    targets, (_, trial) = tuple(context.prepared.targets), gradients_in_doubt(context)
    widens = not trial.error  # a fused kernel may have no float64
    if context.prepared.case.reference:
        yield Series([_against_reference(context)], doubts_eager=True)
    # A kernel for another dtype is other code.
    in_own_dtype = [_call(word, targets, widens=False) for word in ("R", "F", "RR") if widens]
    yield Series([*in_groups(context, widens), *in_own_dtype[:1]], doubts_eager=True)
    layouts = in_other_layouts(context, one_sided=True, of_arguments=not _reads_memory(context))
    if _writes_arguments(context):  # one write would then reach several elements
        layouts = (call for call in layouts if call.label != "expanded arguments")
    yield Series(list(layouts), "against dense memory", doubts_eager=True)
    step = replace(_call("RR", targets, widens=False).steps[0], at_point=True)  # type: ignore[call-arg]
    at_point = Call("the second derivative at the case's own values", (step,))
    if widens and any(slope.outcome == "refutes" for slope in context.try_eager(at_point).slopes.values()):
        yield Series([at_point], doubts_eager=True)
    further = _further_derivatives(context, widens, bool(trial.stops))
    yield Series([*further, *in_own_dtype[1:]], doubts_eager=True)


def gradients_in_doubt(context: ProbeContext) -> tuple[Call, Observation]:
    """The call that doubts all gradients at once, in float64 if it can, and what it shows in float64."""
    if reason := compat.turned_off("consistency"):
        raise NoAnswer(reason)
    targets = tuple(context.prepared.targets)
    if not (targets and context.outputs):
        raise NoAnswer("no output requires grad, so there is no derivative to doubt")
    trial = context.try_eager(_call("R", targets, widens=True))
    return _call("R", targets, widens=not trial.error), trial


def _writes_arguments(context: ProbeContext) -> bool:
    given = context.prepared.named_tensors(context.prepared.inputs)
    left = context.as_given.of_kind(ValueKind.STATE).items()
    dense = [(given[i.leaf], x) for i, x in left if i.leaf in given and x.layout == torch.strided]
    return not all(torch.equal(before, after) for before, after in dense if not after.is_nested)


def _reads_memory(context: ProbeContext) -> bool:
    """With `as_strided` in the function itself, another layout is meant to give another result."""
    found = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            # Inside a Function, which is what this probe doubts, grad mode is off.
            found.append(getattr(func, "__name__", "").startswith("as_strided") and torch.is_grad_enabled())
            return func(*args, **(kwargs or {}))

    context.try_eager(GIVEN.forward_only, around_fn=Watch)
    return any(found)


def _against_reference(context: ProbeContext) -> Call:
    """A reference with weights of its own says nothing about the gradients for the function's."""
    call = Call("against Case.reference", (Forward(one_sided=True), Grad()))
    gradients = context.try_eager(call).of_kind(ValueKind.GRADIENT)
    shared = {item.leaf for item, value in gradients.items() if value is not None}
    wrt = tuple(
        name for name in context.prepared.targets if name in shared or name in context.prepared.arguments
    )
    return replace(call, steps=(call.steps[0], Grad(wrt=wrt)))


def _call(modes: str, wrt: tuple[str, ...], widens: bool) -> Call:
    step = CrossCheck(modes, wrt, widens, "")
    names = ", ".join(wrt[:2]) + (f" and {len(wrt) - 2} more" if wrt[2:] else "")
    step = replace(step, label=f"the {step.order} for {names}")
    return Call(f"the {step.order}{', in float64' * widens}", (step,))


def in_groups(context: ProbeContext, widens: bool) -> Iterator[Call]:
    targets = tuple(context.prepared.targets)
    size = -(-len(targets) // _MOST_GROUPS)
    for start in range(0, len(targets), size):
        yield _call("R", targets[start : start + size], widens)


def _further_derivatives(context: ProbeContext, widens: bool, has_stops: bool) -> Iterator[Call]:
    targets = tuple(context.prepared.targets)
    arguments = tuple(name for name in targets if name in context.prepared.arguments)
    refused: list[str] = []
    for word in _WORDS:
        # Only torch.func nests forward mode, and it reaches neither every parameter nor a frozen stop.
        wrt = targets if word.count("F") < 2 else () if has_stops else arguments
        if wrt and not any(part in word for part in refused):
            yield (call := _call(word, wrt, widens))
            if len(word) < 3 and context.try_eager(call).error:
                refused.append(word)
