"""How the two sides of a script differ, and whether that is still the fault that we began with."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradgauge.base import compat
from gradgauge.diagnosis.repro.emit.script import ReproScript
from gradgauge.diagnosis.repro.emit.spec import FailingValue, ValueKey
from gradgauge.errors import summarise

_TELLING_LETTERS = 70


@dataclass(frozen=True)
class Difference:
    """`series` and `call` count from 1. `nature` stays the same when names and sizes change."""

    series: int
    call: int
    key: ValueKey
    gap: float
    nature: str

    @property
    def failing(self) -> FailingValue:
        """Well below this gap, and so as far above rounding as it can be."""
        return FailingValue(self.key, float(f"{min(self.gap / 4, 0.1):.1g}"))

    @property
    def is_in_output(self) -> bool:
        return self.key[0] in ("output", "requires_grad")


@dataclass(frozen=True)
class Symptom:
    """With `outputs_agree`, a spec whose outputs differ shows something else, however its gradients do."""

    nature: str
    tolerance: float
    outputs_agree: bool

    @classmethod
    def of(cls, shown: Difference, others: Sequence[Difference]) -> "Symptom":
        tolerance = min(shown.gap / 10, 0.02)
        return cls(shown.nature, tolerance, not _outputs_differ(others, tolerance))

    def find(self, differences: Sequence[Difference]) -> Difference | None:
        if self.outputs_agree and _outputs_differ(differences, self.tolerance):
            return None
        alike = (each for each in differences if each.nature == self.nature and each.gap > self.tolerance)
        return max(alike, key=lambda each: each.gap, default=None)


def _outputs_differ(differences: Sequence[Difference], tolerance: float) -> bool:
    return any(each.is_in_output and each.gap > max(tolerance, 0.02) for each in differences)


def _nature(key: ValueKey, got: Mapping[ValueKey, Any]) -> str:
    kind, value = key[0], got.get(key)
    if kind == "error":
        name, _, message = str(value).partition(": ")  # TorchScript's message may name another type
        summary = summarise(Exception(message)).removeprefix("Exception")
        return name + re.sub(r"\d+", "", summary)[: max(_TELLING_LETTERS - len(name), 0)]
    if kind == "requires_grad":
        return f"requires_grad {value}"
    has_nan = isinstance(value, torch.Tensor) and not value.is_sparse and bool(value.isnan().any())
    return f"{kind} with NaN" if has_nan else kind


def differences(script: ReproScript) -> list[Difference]:
    """Run a script, in a worker. Of one that watches a value, only the last call counts."""
    found = []
    with compat.cold_graph_caches(), script.imported() as module:
        watches = hasattr(module, "WATCHED")
        for series, calls in enumerate(
            [(module.compiled, module.CALLS)] if watches else module.SERIES, start=1
        ):
            sides = list(enumerate(zip(*module.both_sides(*calls), strict=True), start=1))
            for call, (wanted, got) in sides[-1:] if watches else sides:
                gaps = {key: module.gap(wanted, got, key) for key in {**wanted, **got}}
                found += [
                    Difference(series, call, key, gap, _nature(key, got)) for key, gap in gaps.items() if gap
                ]
    return found
