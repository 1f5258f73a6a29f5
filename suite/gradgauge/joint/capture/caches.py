"""Caches that the walk cannot enter. What the run on copies leaves there would reach the real call."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

from torch import Tensor

from gradgauge.base.objects import scopes
from gradgauge.errors import UsageError

_MEMO: Any = type(cache(len))


def memos_among(things: Iterable[Any]) -> list[Any]:
    """The user's functions that are under `lru_cache`."""
    return [x for x in things if type(x) is _MEMO and scopes.is_users(x.__wrapped__)]


@contextmanager
def cleared_on_failure(things: Iterable[Any]) -> Iterator[None]:
    before = [(memo, memo.cache_info().misses) for memo in memos_among(things)]
    try:
        yield
    except Exception:
        for memo, misses in before:
            if memo.cache_info().misses != misses:
                memo.cache_clear()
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
