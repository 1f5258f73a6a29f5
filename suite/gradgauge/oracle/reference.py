"""Eager's answers: the specification."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any

import torch
from torch import Tensor

from gradgauge.base.objects.pytree import is_inexact
from gradgauge.base.objects.threads import others_run_user_code
from gradgauge.case.cloning import Convert, are_equal, is_alike, overlapped_names
from gradgauge.case.prepared import PreparedCase
from gradgauge.errors import summarise
from gradgauge.oracle.allowance import RoundingSpread, TensorComparison, elements
from gradgauge.oracle.arithmetic import (
    CoarseRounding,
    Float64,
    InexactCancellation,
    Lineage,
    SameArithmetic,
    widen,
)
from gradgauge.oracle.rehearsal import rehearsed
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
        self._visits: defaultdict[object, Iterator[int]] = defaultdict(lambda: count(1))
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
        seen = rehearsed(interpreter, call, variation)
        interpreter.model_copy.share_equal_weights(self._model_copy)  # both are only copied from now on
        state = interpreter.state()
        for item in seen.of_kind(ValueKind.STATE):
            if item.leaf in state:
                seen.values[item] = state[item.leaf].detach()
        situation = id(call.inputs), call.requires_grad, call.training, call.mode, call.autocast
        question = situation, frozenset(name for _, name in self.cotangents), call.is_first_order
        self._spreads = {question: self._spreads.get(question, {})}
        return Answer(
            self, call, interpreter, seen, self._visits[situation], self._spreads[question], variation
        )

    def advance(self, answer: "Answer", judged: Observation) -> None:
        """Move past a call, taking the backend's judged buffers so that rounding does not pile up."""
        self._model_copy = answer.interpreter.model_copy
        overlapped = overlapped_names(state := answer.interpreter.state())
        for item, value in judged.of_kind(ValueKind.STATE).items():
            own = state.get(item.leaf or "")
            if own is not None and is_alike(own, value) and not are_equal(own, value):
                is_in_place = item.leaf in overlapped and 0 not in own.stride()
                own.data = own.data.copy_(value) if is_in_place else value.clone()


@dataclass
class Answer:
    """Eager's answer to one call, and the costlier replays that settle a difference from it.

    Attributes:
        visits: Numbers the calls with these inputs, flags and mode on which the backend drew other numbers.
        spreads: What replays showed on the calls just before, if they asked the same question.
        refusal: What eager raised under coarser rounding, if it did.
    """

    _reference: Reference
    call: Call
    interpreter: Interpreter
    seen: Observation
    visits: Iterator[int]
    spreads: dict[Item, RoundingSpread]
    variation: Variation
    refusal: str | None = None

    @property
    def is_random(self) -> bool:
        return self.seen.generator_state is not None

    def replay(self, variation: Variation, call: Call | None = None) -> Observation:
        run = rehearsed if variation.adjust else Interpreter.run
        return run(self._reference.interpreter(variation.convert), call or self.call, variation)

    def in_float64(self, variation: Variation = PLAIN) -> Observation | None:
        """None for a random function, whose draws depend on the dtype, and for one that refuses float64."""
        if self.is_random or self._bias:
            return None
        seen = self.replay(replace(variation, convert=widen, around=Float64))
        return None if seen.error else seen

    def coarsely_rounded(self, sample: int) -> Observation:
        """If the case raises under that, as a Cholesky factor or an `assert` may, it is rounded less."""
        seen = self.replay(Variation(around=lambda: CoarseRounding(sample)))
        if seen.error:
            self.refusal = summarise(seen.error).rstrip(".")
            return self.replay(Variation(convert=CoarseRounding(sample).coarsen))
        for item, bias in self._bias.items():
            if isinstance(value := seen.values.get(item), Tensor) and is_alike(value, bias):
                seen.values[item] = value - bias
        return seen

    def inexactly_cancelled(self) -> Observation | None:
        return None if self._bias else self.replay(Variation(around=InexactCancellation))

    def with_unwritten_memory_as_nan(self) -> Observation:
        """A replay in torch's deterministic mode. That switch is global, so not beside other threads."""
        if others_run_user_code():
            return Observation()
        with warnings.catch_warnings(), ExitStack() as stack:
            warnings.simplefilter("ignore")  # of ops that have no deterministic form
            stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            torch.set_deterministic_debug_mode("warn")
            return self.replay(self.variation)

    @cached_property
    def _bias(self) -> dict[Item, Tensor]:
        """How a replay differs under the same arithmetic. A compiler may share that fault."""
        found = {}
        for item, value in self.replay(replace(self.variation, around=SameArithmetic)).values.items():
            eager: Any = self.seen.values.get(item)
            is_comparable = isinstance(eager, Tensor) and isinstance(value, Tensor) and is_alike(eager, value)
            if is_comparable and is_inexact(value) and (elements(eager) != elements(value)).any():
                comparison = TensorComparison(eager, value, is_gradient=True)
                if comparison.far_beyond_floor().any():
                    found[item] = (value - eager).nan_to_num(0, 0, 0)
        return found

    @cached_property
    def differentiates_itself(self) -> bool:
        """Whether the forward takes a derivative, so that its outputs may be gradients."""
        lineage = Lineage()
        self.replay(Variation(around=lambda: lineage), self.call.forward_only)
        return lineage.differentiated

    @cached_property
    def random_items(self) -> set[Any]:
        lineage = Lineage()
        seen = self.replay(Variation(around=lambda: lineage))
        if seen.error:
            return set(self.seen.values)
        return {item for item, value in seen.values.items() if lineage.is_random(value)}
