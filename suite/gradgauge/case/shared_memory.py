"""Memory that a case shares and its copies do not. A case that writes to it cannot be judged."""

import re
import warnings
from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects import pytree
from gradgauge.base.objects.overlaps import overlapping
from gradgauge.base.objects.reach import Reach, reach
from gradgauge.base.util.seeding import kept_generators
from gradgauge.case import Case
from gradgauge.case.cloning import is_ordinary
from gradgauge.case.model_copy import ModelCopy
from gradgauge.errors import UsageError

_STEPS = 4  # in each of six rounds, which is about as many calls as a probe makes
_READ_ONLY = re.compile("(destination|(?<!source )array) is read-only")  # Cython says so of a mere read
SHARED_WRITE = (
    "writes to memory that its copies would not share: that of a NumPy array, as after from_numpy, of two "
    "dtypes, or of an argument and the model. Keep one of the two, or copy it"
)


class SharedMemory:
    """It needs the user's own objects, since pickling separates NumPy arrays as copying does."""

    def __init__(self, case: Case) -> None:
        arguments = {"args": case.inputs.args, "kwargs": dict(case.inputs.kwargs)}
        self._original = ModelCopy(case.fn, None, arguments)
        things = _memory(self._original.reach())
        pairs = list(overlapping(things))
        own = reach(case.fn).tensors.values() if pairs else ()
        given = {*map(id, pytree.tensors(case.inputs))} - {*map(id, own)}
        # Only tensors of one kind are copied together.
        kinds = [(x.dtype, id(x) in given) if isinstance(x, Tensor) else id(x) for x in things]
        self._places = {first for first, second in pairs if kinds[first] != kinds[second]}
        self.things = [things[place] for place in self._places]

    def is_written(self) -> bool:
        """By a copy's steps, as it is and in each mode. A read-only array shows a write that is undone."""
        if not self._places:
            return False
        copy = self._original.copy()
        with copy.installed(), kept_generators(), warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            copies = _memory(found := copy.reach())
            before = marks(shared := [copies[place] for place in self._places])
            for is_writable, training, _ in product((True, False), (None, True, False), range(_STEPS)):
                for array in (x for x in shared if isinstance(x, np.ndarray) and x.dtype != object):
                    array.flags.writeable = is_writable
                try:
                    for root in found.roots.values() if training is not None else ():
                        root.train(bool(training))
                    _step(copy, found.tensors.values())
                except Exception as error:  # the probes report the case's own errors
                    if not is_writable and _READ_ONLY.search(str(error)):
                        return True
                if marks(shared) != before:
                    return True
        return False


def _step(copy: ModelCopy, tensors: Iterable[Tensor]) -> None:
    result = copy.fn(*copy.stateful_arguments["args"], **copy.stateful_arguments["kwargs"])
    outputs, leaves = ([x for x in some if x.requires_grad] for some in (pytree.tensors(result), tensors))
    torch.autograd.grad(outputs, leaves, list(map(torch.ones_like, outputs)), allow_unused=True)


def refuse_shared_writes(case: Case) -> None:
    if SharedMemory(case).is_written():
        raise UsageError(f"The case {SHARED_WRITE}.")


def _memory(found: Reach) -> list[Tensor | np.ndarray]:
    """In the same order for every copy."""
    arrays = (thing for thing in found.foreign if isinstance(thing, np.ndarray))
    return [*filter(is_ordinary, found.tensors.values()), *arrays]


def marks(things: Sequence[Tensor | np.ndarray]) -> list[object]:
    """What a write changes. One through `.data` leaves the version alone."""

    def mark(thing: Tensor | np.ndarray) -> object:
        if isinstance(thing, np.ndarray):
            return thing.tobytes()
        row = thing.detach().clone(memory_format=torch.contiguous_format).view(-1)
        return compat.versions([thing]), row.view(torch.uint8).cpu().numpy().tobytes()

    return list(map(mark, things))
