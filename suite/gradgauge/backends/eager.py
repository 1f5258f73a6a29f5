"""The baseline."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from gradgauge.backends.base import Backend, Compiled, Evidence
from gradgauge.backends.jit_internals import UNOPTIMISED
from gradgauge.backends.recipe import Recipe
from gradgauge.steps.interpreter import really_eager


class _Uncompiled(Compiled):
    calls = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.calls += 1
        yield

    def evidence(self) -> Evidence:
        return Evidence(forward=self.calls)


class Eager(Backend):
    def switches(self) -> AbstractContextManager[object]:
        return really_eager()

    def compile(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Compiled:
        return _Uncompiled(fn)

    def recipe(self) -> Recipe:
        return Recipe("eager", "model", setup=(UNOPTIMISED,))
