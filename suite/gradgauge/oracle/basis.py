"""What a pass rests on: the gradients that were judged, how finely, and those that were left out."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from torch import Tensor

from gradgauge.oracle.allowance import TensorComparison, elements, has_values
from gradgauge.oracle.reference import Answer
from gradgauge.steps.call import Call
from gradgauge.steps.observation import Item

GROSS = 0.25
_SOUND = GROSS / 8  # eager's own error, below which a gross one is not rounding's doing
_COARSE = 0.01
_REPLAYS = 3
_FOR_FURTHER_REPLAYS = 2  # a real doubt gets more replays than these, which widen the allowance a little
_ATTEMPTS = 3
_ZERO = "it is zero, or zero within rounding, on every call"
_NAN = "eager gives NaN"
_HIDDEN = f"rounding moves it so much that an error of {GROSS:.0%} could hide"


@dataclass
class Basis:
    """Gathered over a cell's calls.

    Attributes:
        smallest: By tensor and autocast, the smallest relative error that any call would have caught.
        unsure: For a tensor that some call could not judge, why.
        noise: Those of them that are zero within rounding, though not exactly.
        is_stream: Each call has new values, so each may judge what the earlier ones could not.
        first_call: The plain call with which a case's cells start, if this cell does.
        at_first_call: For each tensor, its smallest error there and whether it is noise. That depends on
            eager alone, so one cell measures it for all.
        far_off: The tensors that passed a call though they lay grossly far from eager's.
    """

    smallest: dict[tuple[str, object], float] = field(default_factory=dict)
    unsure: dict[str, str] = field(default_factory=dict)
    noise: set[str] = field(default_factory=set)
    is_stream: bool = False
    far_off: set[str] = field(default_factory=set)
    first_call: Call | None = None
    at_first_call: dict[str, tuple[float, bool]] = field(default_factory=dict)
    _has_begun: bool = False
    _limits: dict[tuple[str, object], str] = field(default_factory=dict)
    _attempts: Counter[tuple[str, object]] = field(default_factory=Counter)

    def add(self, name: str, error: float, why: str, autocast: object = None) -> None:
        """`why` says what keeps a smaller error from showing."""
        if error < self.smallest.get((name, autocast), math.inf):
            self.smallest[name, autocast], self._limits[name, autocast] = error, why

    def _is_first_call(self, call: Call) -> bool:
        """Most probes start with the same call, on the same values and under the same cotangents."""
        is_first, self._has_begun = not self._has_begun, True
        return is_first and replace(call, label="") == self.first_call

    def assess(self, answer: Answer, comparisons: Mapping[Item, TensorComparison]) -> int:
        """Take in tensors that have passed. Returns how many of those passes say something."""
        call, telling = answer.call, 0
        # A call with no replay has a narrow allowance, but an error would have brought replays on.
        fresh = {item for item, each in comparisons.items() if self._is_due(_name(item), answer, each.eager)}
        had_room = {item for item, each in comparisons.items() if each.spread}
        is_first = self._is_first_call(call)
        known = {item for item in fresh - had_room if is_first and _name(item) in self.at_first_call}
        parts = {item: comparisons[item].thinned() for item in fresh - known}
        for sample in range(_REPLAYS if parts else 0):
            replayed = answer.coarsely_rounded(sample).values
            for item, (part, pick) in parts.items():
                part.add_rounding(pick(replayed.get(item)))

        def measured(item: Item) -> tuple[float, bool]:
            if item in known:
                return self.at_first_call[_name(item)]
            part = parts[item][0] if item in parts else comparisons[item]
            found = (error := part.smallest_error()), error > GROSS and part.is_noise()
            if is_first and item not in had_room:
                self.at_first_call[_name(item)] = found
            return found

        exact = cache(answer.in_float64)

        def is_far_off(item: Item, each: TensorComparison) -> bool:
            """Replays may call a gradient noise that eager itself gets right."""
            if item not in fresh or each.relative_error() <= GROSS or not (widened := exact()):
                return False
            wanted: Any = widened.values.get(item)
            is_alike = isinstance(wanted, Tensor) and len(wanted := elements(wanted)) == len(each.eager)
            return is_alike and bool((each.eager - wanted).norm() < _SOUND * wanted.norm())

        for item, each in comparisons.items():
            name = _name(item)
            if each.eager[0].isnan() and each.eager.isnan().all():
                self.unsure[name] = _NAN
            elif not has_values(each.eager):
                self.unsure.setdefault(name, _ZERO)
                telling += 1
            elif item in fresh or item in had_room:
                self._attempts[name, call.autocast] += item in fresh
                error, is_noise = measured(item)
                if error <= GROSS:
                    if item in fresh:
                        under = f" under {call.autocast[1]} autocast" if call.autocast else ""
                        why = f"rounding{under} moves it that much"
                        self.add(name, error * _FOR_FURTHER_REPLAYS, why, call.autocast)
                    telling += 1
                elif is_noise and name not in self.far_off and not is_far_off(item, each):
                    self.unsure.setdefault(name, _ZERO)
                    self.noise.add(name)
                    telling += 1
                else:
                    self.unsure[name] = _HIDDEN
                    telling += item not in had_room
                    self.far_off |= {name} if each.relative_error() > GROSS else set()
            else:
                telling += 1
        return telling

    def _is_due(self, name: str, answer: Answer, eager: Tensor) -> bool:
        """A tensor is measured once, and again at new values for as long as it cannot be judged."""
        key = name, answer.call.autocast
        is_allowed = self._attempts[key] < (_ATTEMPTS if answer.call.invented else 1)
        # Noise beside judged tensors is a true zero, as for the bias of attention's keys, and stays one.
        is_allowed = self.is_stream or (is_allowed and not (name in self.noise and self.smallest))
        return key not in self.smallest and is_allowed and has_values(eager)

    @property
    def judged(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.smallest))

    @property
    def vague(self) -> set[str]:
        """Those that have values, which rounding or NaN hides."""
        return {name for name, why in self.unsure.items() if why != _ZERO}

    @property
    def left_out(self) -> dict[str, str]:
        judged = set(self.judged)
        return {name: why for name, why in self.unsure.items() if name not in judged}

    @property
    def smallest_error(self) -> float | None:
        """What would have been caught in any judged tensor, rounded up to 1, 2 or 5 times a power of ten."""
        if not (worst := max(self.smallest.values(), default=0.0)):
            return None
        power = math.floor(math.log10(worst))
        return next(step for digit in (1, 2, 5, 10) if (step := float(f"{digit}e{power}")) >= worst)

    @property
    def coarsest(self) -> str | None:
        """The tensor that makes a pass coarse, and why."""
        if (self.smallest_error or 0) < _COARSE:
            return None
        key = max(self.smallest, key=self.smallest.__getitem__)
        return f"{key[0]}, since {self._limits[key]}"

    def as_evidence(self) -> dict[str, Any]:
        found = {
            "judged": self.judged,
            "left_out": self.left_out,
            "smallest_error": self.smallest_error,
            "coarsest": self.coarsest,
        }
        return {key: value for key, value in found.items() if value}


def _name(item: Item) -> str:
    return item.leaf or item.label
