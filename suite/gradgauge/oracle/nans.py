"""Gradients that hold NaN at the case's own inputs, and the op that made the NaN."""

import sys
import traceback
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from gradgauge.base import compat
from gradgauge.base.compat import TorchDispatchMode
from gradgauge.base.objects import pytree
from gradgauge.case.cloning import is_ordinary
from gradgauge.errors import is_user_file
from gradgauge.oracle import allowance
from gradgauge.oracle.reference import Reference
from gradgauge.steps.call import Call
from gradgauge.steps.derivatives import FORWARD_AND_BACKWARD
from gradgauge.steps.interpreter import Interpreter, Variation
from gradgauge.steps.observation import Item, Observation, ValueKind

_CALL = Call("first look", FORWARD_AND_BACKWARD)
_GIVEN = "was already in an argument or a weight"


def has_nan(value: Any) -> bool:
    return isinstance(value, Tensor) and allowance.has_nan(allowance.elements(value))


class _Origins(TorchDispatchMode):
    """Follows each NaN from the op that makes it. The first NaN of a run is often masked, and harmless."""

    def __init__(self) -> None:
        super().__init__()
        self._origins: dict[StorageWeakRef, str] = {}
        self._forwards: dict[int, str] = {}  # by the number of the op's autograd node

    def of(self, tensor: Tensor) -> str:
        return self._origins.get(StorageWeakRef(tensor.untyped_storage()), _GIVEN)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inherited = next(map(self.of, _with_nan((args, kwargs))), None)
        result = op(*args, **(kwargs or {}))
        running = compat.running_autograd_node()
        place = f"{op.overloadpacket.__name__}{_where()}"
        if running in self._forwards:
            place = f"the backward of {self._forwards[running]}"
        self._forwards.setdefault(compat.next_autograd_node() - 1, place.removeprefix("the backward of "))
        if not (op.is_view or "empty" in op.name()):
            for tensor in _with_nan(result):
                self._origins[StorageWeakRef(tensor.untyped_storage())] = inherited or f"comes from {place}"
        return result


def _is_inside_call(entry: tuple[FrameType, int]) -> bool:
    return entry[0].f_code is not Interpreter.run.__code__


def _where() -> str:
    """The innermost line of the user's, or failing that of a model from a library."""
    lines = [
        (frame.f_code.co_filename, frame.f_globals, number)
        for frame, number in takewhile(_is_inside_call, traceback.walk_stack(sys._getframe()))
    ]
    own = [line for line in lines if is_user_file(line[0])]
    foreign = [
        line for line in lines if line[1].get("__name__", "").partition(".")[0] not in ("torch", "gradgauge")
    ]
    return next((f" at {Path(file).name}:{number}" for file, _, number in (*own, *foreign)), "")


def _with_nan(values: Any) -> list[Tensor]:
    return [x for x in pytree.tensors(values) if is_ordinary(x) and has_nan(x)]


def _spoiled(seen: Observation, arguments: Any) -> dict[Item, Tensor]:
    """An argument's gradient is left out beside a NaN in the result, which the user sees anyway."""
    is_silent = not any(map(has_nan, seen.of_kind(ValueKind.OUTPUT).values()))
    gradients = seen.of_kind(ValueKind.GRADIENT).items()
    return {item: g for item, g in gradients if (is_silent or item.leaf not in arguments) and has_nan(g)}


def nan_gradients(reference: Reference) -> str | None:
    """A sentence, if eager's gradients hold NaN."""
    arguments = reference.prepared.arguments
    if not (spoiled := _spoiled(reference.interpreter().run(_CALL), arguments)):
        return None
    origins = _Origins()
    followed = _spoiled(reference.interpreter().run(_CALL, Variation(around=lambda: origins)), arguments)
    first, *others = spoiled
    more = f" and {len(others)} more" * bool(others)
    traced = next(iter(_with_nan(list(followed.values()))), None)
    origin = "" if traced is None else f" The NaN {origins.of(traced)}."
    return f"In plain PyTorch, at the case's own inputs, there is NaN in {first.label}{more}.{origin}"
