"""New values and sizes after warm-up."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gradgauge.case.cloning import is_ordinary
from gradgauge.probes.context import GIVEN, ProbeContext
from gradgauge.probes.inputs import changed, shrunk, with_new_values
from gradgauge.steps.call import Call, Series
from gradgauge.steps.derivatives import Forward
from gradgauge.steps.standalone import seeded

_MOST_ALONE = 6

# For a tensor, the dimensions to resize.
Axes = Callable[[Tensor], list[int]]


def series(context: ProbeContext) -> Iterator[Series]:
    prepared = context.prepared
    calls = context.warmed_up
    for label, sign in (("new values", 1), ("new values of the other sign", -1)):
        calls.append(replace(GIVEN, label=label, inputs=with_new_values(prepared, sign), invented=True))
    others = [
        replace(GIVEN, label=f"further example {number}", inputs=inputs)
        for number, inputs in enumerate(prepared.more_inputs, start=1)
    ] or [*_resized(context), *_other_dimensions(context)]
    caveat = None if others else "Eager accepts no other size that was tried; give Case.more_inputs."
    # The last size comes twice, for an executor that profiles a new size before it specialises.
    yield Series([*calls, *others, *others[-1:], GIVEN], caveat=caveat)


def _resized(context: ProbeContext) -> list[Call]:
    """Calls at other sizes, by the first way of resizing that eager accepts."""
    for size, axes in _ways_to_resize(context):
        calls = []
        # A stale value can take two new sizes to show, and compilers treat a size of one apart.
        for new in dict.fromkeys((size + 2, 2 * size + 3, 1 if size > 1 else 8)):
            inputs = changed(context.prepared, partial(_resize, axes, size, new, seeded("size", new)))
            call = replace(GIVEN, label=f"size {new} for {size}", inputs=inputs, invented=True)
            if not context.try_eager(replace(call, steps=(Forward(),))).error:
                calls.append(call)
        if len(calls) > 1:
            return calls
    return []


def _other_dimensions(context: ProbeContext) -> Iterator[Call]:
    """All the later dimensions that eager accepts change together, which costs a single recompile."""
    prepared = context.prepared
    tensors = list(prepared.named_tensors(prepared.inputs).values())
    places = [(x, axis) for x in tensors if is_ordinary(x) and x.numel() for axis in range(1, x.dim())]

    def call(chosen: list[tuple[Tensor, int]], more: int) -> Call:
        def grown(x: Tensor) -> Tensor:
            axes = [axis for y, axis in chosen if (y.data_ptr(), y.shape) == (x.data_ptr(), x.shape)]
            for axis in dict.fromkeys(axes):
                size = x.shape[axis]
                x = _resize(partial(lambda axis, _: [axis], axis), size, size + more, seeded("size", more), x)
            return x

        about = ", ".join(dict.fromkeys(f"{x.shape[axis] + more} for {x.shape[axis]}" for x, axis in chosen))
        return replace(
            GIVEN, label="other dimensions", about=about, inputs=changed(prepared, grown), invented=True
        )

    def fits(chosen: list[tuple[Tensor, int]]) -> bool:
        return not context.try_eager(replace(call(chosen, 1), steps=(Forward(),))).error

    accepted: list[tuple[Tensor, int]] = []
    for size in dict.fromkeys(x.shape[axis] for x, axis in places):
        # Equal sizes are often tied, as a sequence's length is in its mask. If not, each is tried alone.
        everywhere = [
            (x, axis) for x in tensors if is_ordinary(x) for axis in range(x.dim()) if x.shape[axis] == size
        ]
        later = [(x, axis) for x, axis in places if x.shape[axis] == size]
        if tied := next((way for way in (later, everywhere) if fits([*accepted, *way])), None):
            accepted += tied
        else:
            for place in later[:_MOST_ALONE] if later[1:] else ():
                accepted += [place] if fits([*accepted, place]) else []
    for more in (1, 4) if accepted else ():  # both parities, since a window or a stride may leave a remainder
        yield call(accepted, more)


def _resize(axes: Axes, size: int, new: int, generator: torch.Generator, tensor: Tensor) -> Tensor:
    for axis in axes(tensor):
        tensor = shrunk(tensor.index_select(axis, torch.arange(new, device=tensor.device) % size), generator)
    return tensor


def _ways_to_resize(context: ProbeContext) -> Iterator[tuple[int, Axes]]:
    prepared = context.prepared
    tensors = {name: x for name, x in prepared.named_tensors(prepared.inputs).items() if is_ordinary(x)}
    if batched := {name: dim for name, dim in prepared.batch_dims().items() if name in tensors}:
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
