"""One submodule of a case, as the source of a smaller case."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from gradgauge.base.objects.reach import reach
from gradgauge.case import Case
from gradgauge.runner.catalog.sources import Source
from gradgauge.steps.interpreter import really_eager
from gradgauge.steps.standalone.submodules import submodule_case


@dataclass(frozen=True)
class SubmoduleSource:
    """`path` is the object walk's name for the submodule."""

    whole: Source
    path: str

    @property
    def name(self) -> str:
        return f"{self.path} of {self.whole.name}"

    @cached_property
    def whole_case(self) -> Case:
        return self.whole.load()

    @property
    def module(self) -> nn.Module:
        return reach(self.whole_case.fn).modules[self.path]

    def load(self) -> Case:
        whole = self.whole_case
        with torch.enable_grad(), really_eager():
            case = Case(*submodule_case(whole, lambda _: self.module))
        calls = [replace(call, example=None, numbers=self._own(call.numbers)) for call in whole.watched_calls]
        return replace(case, watched_calls=calls)

    def _own(self, numbers: Mapping[str, Any]) -> dict[str, Any]:
        prefix = f"{self.path}."
        return {
            name.removeprefix(prefix): value for name, value in numbers.items() if name.startswith(prefix)
        }
