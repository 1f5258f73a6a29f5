"""Caches that the walk cannot enter. What the run on copies leaves there would reach the real call."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

from torch import Tensor

from gradgauge.base.objects import scopes
from gradgauge.errors import UsageError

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

    def has_grown(self) -> bool:
        return [id(key) for key in list(self._entries)[-1:]] != [id(key) for key, _ in self._latest]


def memos_among(things: Iterable[Any]) -> list[Memo]:
    """Those of the user's."""
    return [Memo(x) for x in things if type(x) is _MEMO and scopes.is_users(x.__wrapped__)]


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
