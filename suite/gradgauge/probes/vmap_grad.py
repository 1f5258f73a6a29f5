"""Per-sample gradients, compiled around the transform and inside it."""

from collections.abc import Iterator

from gradgauge.objects import pytree
from gradgauge.objects.pytree import is_inexact
from gradgauge.probes.context import NoAnswer, ProbeContext
from gradgauge.steps.call import Call, Series
from gradgauge.steps.derivatives import Transformed
from gradgauge.steps.per_sample import PerSample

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
    sample = [t.narrow(dims[name], 0, 1) if name in dims else t for name, t in tensors.items()]
    seen = context.try_eager(
        Call("one sample", inputs=pytree.with_tensors(prepared.inputs, sample)), with_loss=False
    )
    if seen.error:
        raise NoAnswer("eager cannot run one sample alone") from seen.error
    outputs = [seen.values[item] for item in seen.requires_grad]
    results = tuple((tuple(y.shape), str(y.dtype).removeprefix("torch.")) for y in outputs if is_inexact(y))
    if not results:
        raise NoAnswer("no output is a floating-point tensor")
    calls = [Call("vmap(grad)", (Transformed("per-sample gradient"),), context.positional_inputs)] * _CALLS
    has_parameters = any(name not in prepared.arguments for name in prepared.targets)
    yield Series(
        calls, "compiled around it", PerSample(True, wanted or (() if has_parameters else floats), results)
    )
    if floats:
        yield Series(calls, "compiled inside it", PerSample(False, wanted or floats, results))
