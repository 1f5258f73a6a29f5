"""A copy of a NumPy array shares no memory, so a case that writes to shared memory cannot be judged."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects.overlaps import overlapping
from gradgauge.base.objects.reach import Reach
from gradgauge.base.util.seeding import kept_generators
from gradgauge.case import Case
from gradgauge.case.cloning import is_ordinary
from gradgauge.case.model_copy import ModelCopy
from gradgauge.errors import UsageError


def refuse_shared_writes(case: Case) -> None:
    """It needs the user's own objects: pickling loses what they share, as copying does."""
    original = ModelCopy(case.fn, None, {"args": case.inputs.args, "kwargs": dict(case.inputs.kwargs)})
    things = _memory(original.reach())
    pairs = [pair for pair in overlapping(things) if isinstance(things[pair[0]], np.ndarray)]
    if not pairs:
        return
    copy = original.copy()
    with copy.installed(), kept_generators():
        copies = _memory(copy.reach())
        shared = [copies[place] for place in {place for pair in pairs for place in pair}]
        before = list(map(_mark, shared))
        with suppress(Exception), torch.enable_grad():  # the first look reports the case's own errors
            copy.fn(*copy.stateful_arguments["args"], **copy.stateful_arguments["kwargs"])
    if list(map(_mark, shared)) != before:
        raise UsageError(
            "The case writes to memory that a NumPy array shares with a tensor or another array, as after "
            "from_numpy. The judged copies would not share it. Keep one of the two, or copy the array."
        )


def _memory(found: Reach) -> list[Tensor | np.ndarray]:
    """In the same order for every copy."""
    arrays = (thing for thing in found.foreign if isinstance(thing, np.ndarray))
    return [*filter(is_ordinary, found.tensors.values()), *arrays]


def _mark(thing: Tensor | np.ndarray) -> object:
    """What a write changes. One through `.data` leaves the version alone."""
    if isinstance(thing, np.ndarray):
        return thing.tobytes()
    row = thing.detach().clone(memory_format=torch.contiguous_format).view(-1)
    return compat.versions([thing]), row.view(torch.uint8).numpy().tobytes()
