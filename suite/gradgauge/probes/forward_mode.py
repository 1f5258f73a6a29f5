"""Dual tensors and torch.func.jvp, around the compiled function and inside it."""

from collections.abc import Iterator
from dataclasses import replace

from gradgauge.base.objects.pytree import is_inexact
from gradgauge.probes.context import NoAnswer, ProbeContext
from gradgauge.steps.call import Call, Series
from gradgauge.steps.derivatives import Transformed
from gradgauge.steps.transforms import Transform

_CALLS = 3


def series(context: ProbeContext) -> Iterator[Series]:
    floats = tuple(name for name, x in context.plain_arguments("forward mode").items() if is_inexact(x))
    wrt = tuple(name for name in floats if name in context.prepared.targets) or floats
    if not (wrt or context.parameters):
        raise NoAnswer("no argument or parameter can carry a tangent")
    for around in (False, True) if wrt else (True,):
        for dual, label in ((True, "dual tensors"), (False, "torch.func.jvp")):
            call = Call(label, (Transformed("tangent", of_leaves=False),))
            # With nothing for a backward to save, a compiler takes another path.
            calls = [*[call] * _CALLS, replace(call, label=f"{label} under no_grad", mode="no_grad")]
            where = "compiled around it" if around else "compiled inside it"
            yield Series(calls, where, Transform("Tangents", around, wrt, (("dual", dual),)))
