"""Eager's answers: the specification."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from gradgauge.case.cloning import Convert, is_alike
from gradgauge.case.prepared import PreparedCase
from gradgauge.oracle.allowance import RoundingSpread
from gradgauge.oracle.arithmetic import CoarseRounding, Float64, Lineage, widen
from gradgauge.steps.call import Call
from gradgauge.steps.frame import Cotangents
from gradgauge.steps.interpreter import PLAIN, Interpreter, Variation
from gradgauge.steps.observation import Item, Observation, ValueKind
from gradgauge.steps.transforms import Transform


class Reference:
    """Follows a sequence of calls. Each runs on a new copy, so that it can be replayed from its start."""

    def __init__(self, prepared: PreparedCase, transform: Transform | None = None) -> None:
        self.prepared = prepared
        self.cotangents: Cotangents = {}
        self._transform = transform
        self._spreads: dict[object, dict[Item, RoundingSpread]] = {}
        self._visits: Counter[object] = Counter()
        self._model_copy = prepared.original.copy(fresh_scripts=True)
        self._model_copy.share_equal_weights(prepared.original)

    def interpreter(self, convert: Convert | None = None) -> Interpreter:
        model_copy = self._model_copy.copy(convert)
        with model_copy.installed():
            fn = (
                self._transform.wrap(model_copy.fn, self.prepared, model_copy)
                if self._transform
                else model_copy.fn
            )
        return Interpreter(self.prepared, model_copy, fn, cotangents=self.cotangents)

    def ask(self, call: Call, variation: Variation = PLAIN, *, keep_cotangents: bool = False) -> "Answer":
        if not keep_cotangents:
            self.cotangents.clear()
        interpreter = self.interpreter()
        seen = interpreter.run(call, variation)
        interpreter.model_copy.share_equal_weights(self._model_copy)  # both are only copied from now on
        state = interpreter.state()
        for item in seen.of_kind(ValueKind.STATE):
            if item.leaf in state:
                seen.values[item] = state[item.leaf].detach()
        situation = id(call.inputs), call.requires_grad, call.training, call.mode
        self._visits[situation] += 1
        question = situation, frozenset(name for _, name in self.cotangents), call.is_first_order
        self._spreads = {question: self._spreads.get(question, {})}
        return Answer(self, call, interpreter, seen, self._visits[situation], self._spreads[question])

    def advance(self, answer: "Answer", judged: Observation) -> None:
        """Move past a call, taking the backend's judged buffers so that rounding does not pile up."""
        self._model_copy = answer.interpreter.model_copy
        state = answer.interpreter.state()
        for item, value in judged.of_kind(ValueKind.STATE).items():
            own = state.get(item.leaf or "")
            if own is not None and is_alike(own, value) and not torch.equal(own, value):
                own.data = value.clone()


@dataclass
class Answer:
    """Eager's answer to one call, and the costlier replays that settle a difference from it.

    Attributes:
        visit: The calls so far with these inputs, flags and mode, this one included.
        spreads: What replays showed on the calls just before, if they asked the same question.
    """

    _reference: Reference
    call: Call
    interpreter: Interpreter
    seen: Observation
    visit: int
    spreads: dict[Item, RoundingSpread]

    @property
    def is_random(self) -> bool:
        return self.seen.generator_state is not None

    def replay(self, variation: Variation, call: Call | None = None) -> Observation:
        return self._reference.interpreter(variation.convert).run(call or self.call, variation)

    def in_float64(self, variation: Variation = PLAIN) -> Observation | None:
        """None for a random function, whose draws depend on the dtype, and for one that refuses float64."""
        if self.is_random:
            return None
        seen = self.replay(replace(variation, convert=widen, around=Float64))
        return None if seen.error else seen

    def coarsely_rounded(self, sample: int) -> Observation:
        return self.replay(Variation(around=lambda: CoarseRounding(sample)))

    @cached_property
    def differentiates_itself(self) -> bool:
        """Whether the forward takes a derivative, so that its outputs may be gradients."""
        lineage = Lineage()
        self.replay(Variation(around=lambda: lineage), replace(self.call, steps=self.call.steps[:1]))
        return lineage.differentiated

    @cached_property
    def random_items(self) -> set[Any]:
        lineage = Lineage()
        seen = self.replay(Variation(around=lambda: lineage))
        if seen.error:
            return set(self.seen.values)
        return {item for item, value in seen.values.items() if lineage.is_random(value)}
