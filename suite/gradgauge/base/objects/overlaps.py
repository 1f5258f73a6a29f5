"""Which tensors and NumPy arrays lie in the same memory."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects.pytree import addresses


def shares_an_array(things: Sequence[Tensor | np.ndarray], arrays: Sequence[np.ndarray]) -> bool:
    """Whether one of these lies in the memory of an array other than itself, as after `from_numpy`."""
    both = [*things, *arrays]
    return any(a < len(things) <= b and both[a] is not both[b] for a, b in overlapping(both))


def _addresses(thing: Tensor | np.ndarray) -> tuple[int, int] | None:
    if isinstance(thing, Tensor):
        tensor = compat.layers(thing)[-1]
        has_memory = tensor.layout == torch.strided and tensor.numel() and not tensor.is_meta
        return addresses(tensor) if has_memory else None
    steps = [(size - 1) * stride for size, stride in zip(thing.shape, thing.strides, strict=True)]
    start = thing.ctypes.data + sum(step for step in steps if step < 0)
    return (start, start + sum(map(abs, steps)) + thing.itemsize) if thing.size else None


def overlapping(things: Sequence[Tensor | np.ndarray]) -> Iterator[tuple[int, int]]:
    """The places of each two whose addresses overlap, in both orders."""
    stretches = sorted((*found, n) for n, found in enumerate(map(_addresses, things)) if found)
    unfinished: dict[int, int] = {}
    for start, stop, later in stretches:
        unfinished = {place: end for place, end in unfinished.items() if end > start}
        for earlier in unfinished:
            yield from ((earlier, later), (later, earlier))
        unfinished[later] = stop
