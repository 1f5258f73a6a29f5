"""Per-sample gradients, compiled around the transform and inside it."""

from collections.abc import Iterator
from functools import partial

from gradgauge.base.objects.pytree import is_inexact
from gradgauge.probes.context import ProbeContext
from gradgauge.steps.call import Call, Series
from gradgauge.steps.derivatives import Transformed
from gradgauge.steps.transforms import Transform

_CALLS = 3


def series(context: ProbeContext) -> Iterator[Series]:
    prepared = context.prepared
    tensors, dims = context.plain_arguments("vmap"), prepared.batch_dims()
    floats = tuple(name for name, tensor in tensors.items() if is_inexact(tensor))
    wanted = tuple(
        name
        for name in floats
        if name in prepared.targets or (tensors[name].requires_grad and not prepared.chosen)
    )
    calls = [Call("vmap(grad)", (Transformed("per-sample gradient"),))] * _CALLS
    has_parameters = any(name not in prepared.arguments for name in prepared.targets)
    transform = partial(Transform, "PerSampleGradients", options=(("dims", tuple(dims.items())),))
    yield Series(calls, "compiled around it", transform(True, wanted or (() if has_parameters else floats)))
    if floats:
        yield Series(calls, "compiled inside it", transform(False, wanted or floats))
