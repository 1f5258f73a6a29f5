"""Telling a recording's random draws apart.

Each is named by the state of the generator before it, so that a checkpoint's replay finds the same one.
"""

import hashlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from gradgauge.base import compat
from gradgauge.base.objects.generators import drawing
from gradgauge.base.util.devices import generator_state
from gradgauge.joint.ir.lines import refusal
from gradgauge.joint.record import functionalize

# A recording starts here, or a function that seeds a generator to where it stands would go unnoticed.
_UNLIKELY_SEED = 0x5EED_0F_7_ACE


def _generator_state() -> str:
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    return hashlib.sha256(generator_state(device)).hexdigest()


def is_generator_state(tensor: torch.Tensor) -> bool:
    """Whether `get_rng_state()` gave it during a recording. A state begins with its seed."""
    if type(tensor) is not torch.Tensor or tensor.dtype != torch.uint8 or tensor.dim() != 1:
        return False
    with compat.isolated():
        return bytes(tensor[:8].tolist()) == _UNLIKELY_SEED.to_bytes(8, sys.byteorder)


class Draws:
    def __init__(self) -> None:
        self._states: set[str] = set()
        self._latest = torch.Generator("cpu").manual_seed(_UNLIKELY_SEED).get_state()

    @contextmanager
    def continued(self) -> Iterator[None]:
        """Go on from the last draw, and leave the caller's generator as it was."""
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with torch.random.fork_rng(gpus):
            torch.set_rng_state(self._latest)
            if gpus:
                torch.cuda.manual_seed_all(_UNLIKELY_SEED)
            self._states.add(_generator_state())
            yield
            self._known_state()

    def name(self, op: compat.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        """Empty for an op that draws nothing."""
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return ""
        named = functionalize.by_name(op, args, kwargs)
        if "dropout_p" in str(compat.schema(op)) and not named.get("dropout_p"):
            return ""
        if named.get("generator") is not None:
            raise refusal("it draws from a generator of its own", "Draw outside and pass the numbers in")
        with compat.isolated(), drawing():
            state = self._known_state()
            torch.rand((), device="cpu")
            if (after := _generator_state()) not in self._states:
                self._states.add(after)
                self._latest = torch.get_rng_state()
        return state

    def _known_state(self) -> str:
        if (state := _generator_state()) not in self._states:
            raise refusal("it seeds the random generator", "Seed it before the call")
        return state
