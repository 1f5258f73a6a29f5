"""Notices when a weight that is built into an engine changes.

A version counter misses `weight.data.mul_(2)`, and comparing values reads the whole model on each call.
So the weight's memory is marked copy-on-write, a mark that any write clears, and values are compared
only once it is gone.
"""

import itertools
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradgauge.base.compat import is_copy_on_write, make_copy_on_write

_counter = itertools.count()
# Shared, because whoever renews a mark would hide the write from every other watcher.
_stamps: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()


def _stamp(tensor: Tensor) -> int:
    """A number that stays the same only while nothing can have written to this memory."""
    memory = tensor.untyped_storage()
    # Memory that NumPy has seen, or that other processes share, is written behind torch's back.
    if not memory.resizable() or (tensor.is_cpu and memory.is_shared()):
        return next(_counter)
    if memory not in _stamps or not is_copy_on_write(tensor):
        try:
            make_copy_on_write(tensor)
        except RuntimeError:
            return next(_counter)
        _stamps[memory] = next(_counter)
    return _stamps[memory]


class WeightGuard:
    """Keeps a copy of a weight as it was, in `value`."""

    def __init__(self, weight: Tensor) -> None:
        self.value = weight.detach().clone()
        self._seen = (_stamp(weight), weight.storage_offset())

    def still_holds(self, weight: Tensor) -> bool:
        seen = (_stamp(weight), weight.storage_offset())
        if seen != self._seen and not torch.equal(weight, self.value):
            return False
        self._seen = seen
        return True
