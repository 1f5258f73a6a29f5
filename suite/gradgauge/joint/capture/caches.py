"""Caches that the walk cannot enter. What the run on copies leaves there would reach the real call."""

import gc
import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects import holders, scopes
from gradgauge.base.objects.snapshot import Snapshot
from gradgauge.base.objects.swapping import differ
from gradgauge.base.util.devices import generator_state
from gradgauge.errors import UsageError
from gradgauge.joint.ir.lines import SourceLine, Stopped, refusal

_MEMO: Any = type(cache(len))


class Memo:
    """A function under `lru_cache`, and the entry that was its latest when this was made."""

    def __init__(self, function: Any) -> None:
        self.function = function
        *_, self._entries = (
            x for x in gc.get_referents(function) if type(x) is dict and x is not vars(function)
        )
        self._latest = list(self._entries.items())[-1:]

    def has_its_entry(self) -> bool:
        return all(self._entries.get(key) is value for key, value in self._latest)

    def results(self) -> list[Any]:
        """With a `maxsize`, the entries are links, and the cache itself reports each key and its result."""
        if self.function.cache_parameters()["maxsize"] is None:
            return list(self._entries.values())
        keys = {*map(id, self._entries)}
        held = (x for x in gc.get_referents(self.function) if x is not self._entries)
        return [result for key, result in pairwise(held) if id(key) in keys]

    def has_grown(self) -> bool:
        return [id(key) for key in list(self._entries)[-1:]] != [id(key) for key, _ in self._latest]


def memos_among(things: Iterable[Any]) -> list[Memo]:
    """Those of the user's."""
    return [Memo(x) for x in things if type(x) is _MEMO and scopes.is_users(x.__wrapped__)]


def beyond(state: Snapshot, results: Any) -> Snapshot:
    """What these hold besides the function's state."""
    return Snapshot(((results,), {}), state)


class Filling:
    """Watches these caches during a run on copies, which must leave nothing of its own in them."""

    def __init__(self, state: Snapshot) -> None:
        self._state, memos = state, memos_among(state.objects)
        self.codes = {getattr(memo.function.__wrapped__, "__code__", None) for memo in memos}
        self._draws: list[bytes] = []
        self._contents: list[tuple[Any, holders.Items]] = []
        self._remember([memo.results() for memo in memos])

    def note(self, event: str, result: Any, line: SourceLine) -> None:
        """One of the `codes` begins or returns. Raising then keeps its result out of the cache."""
        with compat.isolated(), compat.no_function_modes():
            device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
            draws = pickle.dumps((generator_state(device), random.getstate(), np.random.get_state()))
            self._remember(result)
        if event == "call":
            self._draws.append(draws)
        elif self._draws.pop() != draws:  # this run's draws are taken back
            why = refusal("it fills a cache with random numbers", "Fill it before the call", line)
            why.recurs = False
            raise Stopped(why)

    def undo_writes(self) -> None:
        if written := [(x, held) for x, held in self._contents if differ(holders.items(x), held)]:
            for holder, held in written:
                holders.assign(holder, held)
            raise Stopped(
                refusal("it changes an object that an lru_cache holds", "Keep that object on the module")
            )

    def _remember(self, result: Any) -> None:
        self._contents += [(x, holders.items(x)) for x in beyond(self._state, result).holders]


@contextmanager
def cleared_on_failure(things: Iterable[Any]) -> Iterator[None]:
    memos = memos_among(things)
    try:
        yield
    except Exception:
        for memo in filter(Memo.has_grown, memos):
            memo.function.cache_clear()
        raise


def forbid_gradients(copies: Iterable[Tensor]) -> None:
    """A gradient that arrives at a copy later on is one that its original has lost."""
    for copy in copies:
        if copy.requires_grad:
            copy.register_hook(_lost)


def _lost(_: Tensor) -> NoReturn:
    raise UsageError(
        "This gradient would be lost: a cache that gradgauge cannot see holds a tensor that was computed "
        "from copies of the inputs while tracing. Keep that cache on the module, or fill it before the call."
    )
