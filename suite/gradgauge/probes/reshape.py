"""New values and sizes after warm-up."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gradgauge.probes.context import ProbeContext
from gradgauge.probes.inputs import changed, shrunk, with_new_values
from gradgauge.steps.call import Call, Series
from gradgauge.steps.derivatives import FORWARD_AND_BACKWARD, Forward
from gradgauge.steps.standalone import seeded

_GIVEN = Call("as given", FORWARD_AND_BACKWARD)

# For a tensor, the dimensions to resize.
Axes = Callable[[Tensor], list[int]]


def series(context: ProbeContext) -> Iterator[Series]:
    prepared = context.prepared
    calls = [_GIVEN] * context.warmup
    for label, sign in (("new values", 1), ("new values of the other sign", -1)):
        calls.append(replace(_GIVEN, label=label, inputs=with_new_values(prepared, sign), invented=True))
    others = [
        replace(_GIVEN, label=f"further example {number}", inputs=inputs)
        for number, inputs in enumerate(prepared.more_inputs, start=1)
    ] or _resized(context)
    caveat = None if others else "Eager accepts no other size that was tried; give Case.more_inputs."
    # The last size comes twice, for an executor that profiles a new size before it specialises.
    yield Series([*calls, *others, *others[-1:], _GIVEN], caveat=caveat)


def _resized(context: ProbeContext) -> list[Call]:
    """Calls at other sizes, by the first way of resizing that eager accepts."""
    for size, axes in _ways_to_resize(context):
        calls = []
        # A stale value can take two new sizes to show, and compilers treat a size of one apart.
        for new in dict.fromkeys((size + 2, 2 * size + 3, 1 if size > 1 else 8)):
            inputs = changed(context.prepared, partial(_resize, axes, size, new, seeded("size", new)))
            call = replace(_GIVEN, label=f"size {new} for {size}", inputs=inputs, invented=True)
            if not context.try_eager(replace(call, steps=(Forward(),))).error:
                calls.append(call)
        if len(calls) > 1:
            return calls
    return []


def _resize(axes: Axes, size: int, new: int, generator: torch.Generator, tensor: Tensor) -> Tensor:
    for axis in axes(tensor):
        tensor = shrunk(tensor.index_select(axis, torch.arange(new, device=tensor.device) % size), generator)
    return tensor


def _ways_to_resize(context: ProbeContext) -> Iterator[tuple[int, Axes]]:
    prepared = context.prepared
    tensors = prepared.named_tensors(prepared.inputs)
    if batched := prepared.batch_dims():
        dims = {tensors[name].data_ptr(): [dim] for name, dim in batched.items()}
        name, dim = next(iter(batched.items()))
        yield tensors[name].shape[dim], lambda tensor: dims.get(tensor.data_ptr(), [])
    for size in dict.fromkeys(len(tensor) for tensor in tensors.values() if tensor.dim() and len(tensor)):
        yield from _leading(size, list(tensors.values()))


def _leading(size: int, tensors: list[Tensor]) -> Iterator[tuple[int, Axes]]:
    first = next(tensor for tensor in tensors if tensor.shape[:1] == (size,))
    yield size, lambda tensor: [0] if tensor.shape[:1] == (size,) else []
    yield size, lambda tensor: [0] if tensor.data_ptr() == first.data_ptr() and tensor.dim() else []
    yield size, lambda tensor: [axis for axis, length in enumerate(tensor.shape) if length == size]
