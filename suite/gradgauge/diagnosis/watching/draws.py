"""Giving eager the random numbers that a compiled call drew."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradgauge.base.compat import TorchDispatchMode

aten = torch.ops.aten

_WORD = 0xFFFFFFFF
_CHUNK = 1 << 14


def _philox(seed: int, start: int, stop: int) -> Tensor:
    """Two rows of uniform numbers: the first two words of Philox4x32-10, at each of these counters."""
    a: Any = np.arange(start, stop, dtype=np.uint64)
    b = c = d = np.zeros_like(a)
    for turn in range(10):
        low_key, high_key = (seed + turn * 0x9E3779B9) & _WORD, turn * 0xBB67AE85 & _WORD
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = right >> 32 ^ b ^ low_key, right & _WORD, left >> 32 ^ d ^ high_key, left & _WORD
    return torch.from_numpy((np.stack([a, b]) & _WORD >> 1).astype(np.float32)) * 4.6566127342e-10


def _normal(pair: Tensor) -> Tensor:
    radius, angle = (1 - pair).double()
    return (-2 * radius.log()).sqrt() * (2 * torch.pi * angle).cos()


class InductorDraws(TorchDispatchMode):
    """Draws as Inductor's CPU kernels do: each op takes one seed, and counts through its memory from there.

    Whether a graph really drew so shows afterwards, in the generator's state and in the outputs.
    In half precision a kernel may round dropout's rate, and the draw, before it compares the two.
    """

    def __init__(self, rounds_rate: bool, rounds_draw: bool) -> None:
        super().__init__()
        self._rounds = rounds_rate, rounds_draw
        self._made: dict[object, Tensor] = {}  # every replay asks for the same numbers

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.bernoulli_.float:  # dropout's mask
            for_rate, for_draw = (args[0].dtype if rounds else torch.float32 for rounds in self._rounds)
            rate = torch.tensor(1 - (args[1] if args[1:] else 0.5), dtype=for_rate, device="cpu").float()
            kind, change = str(args[1:]), lambda pair: pair[0].to(for_draw).float() > rate
        elif op in (aten.rand.default, aten.rand_like.default):
            kind, change = "uniform", lambda pair: pair[0]
        elif op in (aten.randn.default, aten.randn_like.default):
            kind, change = "normal", lambda pair: _normal(pair).float()
        else:
            return op(*args, **kwargs)
        before = torch.get_rng_state()
        result = op(*args, **kwargs)
        if torch.equal(before, torch.get_rng_state()):  # another device, or a generator of the user's
            return result
        torch.set_rng_state(before)
        seed, count = int(torch.randint(-(2**63), 2**63 - 1, (1,), device="cpu")), result.numel()
        if (key := (kind, seed, count)) not in self._made:
            parts = (_philox(seed, start, min(start + _CHUNK, count)) for start in range(0, count, _CHUNK))
            self._made[key] = torch.cat([*map(change, parts)])
        result.as_strided((count,), (1,)).copy_(self._made[key])
        return result


# torch 2.13 takes the first of these.
AS_INDUCTOR = [partial(InductorDraws, *rounds) for rounds in ((True, False), (False, False), (True, True))]
