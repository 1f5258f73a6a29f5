"""One eager run on copies, against which a new trace is checked."""

import dataclasses
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradgauge.base import compat
from gradgauge.base.objects.generators import same_draws
from gradgauge.base.objects.overlaps import shares_an_array
from gradgauge.base.objects.snapshot import token
from gradgauge.engines.symbols import Sizes, at, evaluate
from gradgauge.errors import is_user_file
from gradgauge.joint.call import CallInputs
from gradgauge.joint.capture.substitute import CallResult, StandIns, call_with_tensors, substituting
from gradgauge.joint.epilogue.templates import Computed, GraphOutput, Plain
from gradgauge.joint.guards.tensors import TensorGuard
from gradgauge.joint.ir.lines import SourceLine, refusal
from gradgauge.joint.ir.sizes import copy_with, laid_out
from gradgauge.joint.record.interception import GradTracker

Context = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class EagerRun:
    """`inputs` are the values before the call. The function got `copies`, whose sources are `leaves`.

    `raised` has torch's functions whose errors it caught, each with its line.
    """

    call: CallInputs
    inputs: list[Tensor]
    leaves: list[Tensor]
    copies: list[Tensor]
    versions: list[int]
    called: CallResult
    python_state: Context
    observed: Context
    raised: list[tuple[Any, SourceLine | None]]

    def written(self) -> list[int]:
        return [n for n, now in enumerate(compat.versions(self.copies)) if now != self.versions[n]]

    def gradients(
        self, outputs: list[Tensor], leaves: list[Tensor], retain_graph: bool = False
    ) -> tuple[list[Tensor], Sequence[Any]]:
        """Seeded cotangents, and the gradients that they give."""
        cotangents = [_cotangent(y, seed) for seed, y in enumerate(outputs)]
        with (
            self.python_state(),
            substituting(),
            same_draws(self.inputs),
            compat.no_autocast(),
            self.observed(),
        ):
            return cotangents, torch.autograd.grad(
                outputs, leaves, cotangents, retain_graph, allow_unused=True
            )


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


def not_a_leaf(leaf: Tensor, guard: TensorGuard) -> Tensor:
    """The same values in the same layout, with a history."""
    with torch.enable_grad():
        return _Computed.apply(leaf) if guard.gaps else leaf.clone()


def run_in_eager(
    call: CallInputs,
    guards: Sequence[TensorGuard],
    stand_ins: StandIns,
    defers_hooks: bool,
    listening: Callable[[CallInputs], AbstractContextManager[object]] = nullcontext,
) -> EagerRun:
    """Any error but a refusal is the function's own, or comes from running it on copies."""
    call = call.unshared()
    observed = partial(listening, call)
    inputs = [compat.one_sample(tensor).detach() for tensor in call.tensors]
    if call.twins:  # another thread may step the weights before the trace has been run on them
        inputs = list(map(torch.clone, inputs))

    def once() -> EagerRun:
        leaves: list[Tensor] = []
        for real, data, guard in zip(call.tensors, inputs, guards, strict=True):
            copy = copy_with(data, guard.gaps) if guard.gaps else laid_out(data, guard.order)
            copy = copy.detach().requires_grad_(guard.requires_grad)
            leaves.append(nn.Parameter(copy, guard.requires_grad) if isinstance(real, nn.Parameter) else copy)
        copies = [
            x if guard.is_leaf else not_a_leaf(x, guard) for x, guard in zip(leaves, guards, strict=True)
        ]
        versions, function_mode = (
            compat.versions(copies),
            GradTracker(copies, call.grads is not None, defers_hooks),
        )
        with same_draws(inputs):
            called = call_with_tensors(call, copies, function_mode, stand_ins, call.numbers(), observed())
        python_state = partial(call.python_state().showing, called.left)
        raised = [(func, line) for func, line, _ in function_mode.raised]
        return EagerRun(call, inputs, leaves, copies, versions, called, python_state, observed, raised)

    before, rewind = _outside_draws(call), _rewinder(call)
    try:
        eager_run = once()
        if _outside_draws(call) != before:
            cause = "it draws random numbers from Python or NumPy, which a graph would freeze"
            raise refusal(
                cause, "Draw them with torch, or outside the compiled function", _drawing_line(call, once)
            )
        if call.arrays and shares_an_array(eager_run.called.outputs, call.arrays):  # a graph gives a copy
            raise refusal("a result shares its memory with a NumPy array", "Clone it")
    finally:
        rewind()  # for the call in eager that follows a refusal
    return eager_run


def _generators(call: CallInputs) -> Iterator[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """How to get and to set the state of each generator that is not torch's."""
    for x in (random, np.random, *call.state.generators, *call.arguments.generators):
        if isinstance(x, np.random.Generator):
            yield partial(getattr, x.bit_generator, "state"), partial(setattr, x.bit_generator, "state")
        else:
            yield (x.getstate, x.setstate) if hasattr(x, "getstate") else (x.get_state, x.set_state)


def _outside_draws(call: CallInputs) -> bytes:
    return pickle.dumps([get() for get, _ in _generators(call)])


def _rewinder(call: CallInputs) -> Callable[[], object]:
    states = [(put, get()) for get, put in _generators(call)]
    return lambda: [put(state) for put, state in states]


def _drawing_line(call: CallInputs, once: Any) -> SourceLine | None:
    """Run again line by line, until a generator moves."""
    before, lines = _outside_draws(call), []

    def follow(frame: Any, event: str, _: Any) -> Any:
        if not is_user_file(frame.f_code.co_filename) or _outside_draws(call) != before:
            return None
        lines.append(SourceLine(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        return follow

    previous = sys.gettrace()
    sys.settrace(follow)
    try:
        once()
    finally:
        sys.settrace(previous)
    return lines[-1] if lines else None


class Mismatch(Exception):
    """The trace is not what eager did. The message says in what."""

    def __init__(self, message: str, line: SourceLine | None = None) -> None:
        super().__init__(message)
        self.line = line


def paired(traced: Any, eager: Any, sizes: Sizes) -> Iterator[tuple[GraphOutput, GraphOutput | Plain]]:
    """Walk two calls' effects side by side, and give each traced tensor with eager's."""
    if isinstance(traced, GraphOutput) and isinstance(eager, Plain if traced.as_number else GraphOutput):
        yield traced, eager
    elif (
        dataclasses.is_dataclass(traced)
        and type(traced) is type(eager)
        and not isinstance(traced, Plain | type)
    ):
        for part in dataclasses.fields(traced):
            yield from paired(getattr(traced, part.name), getattr(eager, part.name), sizes)
    elif type(traced) is tuple and type(eager) is tuple and len(traced) == len(eager):
        for mine, theirs in zip(traced, eager, strict=True):
            yield from paired(mine, theirs, sizes)
    elif isinstance(traced, Plain | Computed) and isinstance(eager, Plain):
        value = at(sizes, traced.value) if isinstance(traced, Plain) else evaluate(traced.source, sizes)
        if not _is_same(value, eager.value):
            raise Mismatch(f"it gives {value!r} where eager gives {eager.value!r}")
    elif traced != eager:
        raise Mismatch("it returns or stores other objects than eager")


def _is_same(this: Any, that: Any) -> bool:
    if isinstance(this, np.ndarray) and isinstance(that, np.ndarray):
        return this.tobytes() == that.tobytes()
    if isinstance(this, types.FunctionType) and isinstance(that, types.FunctionType):
        return this.__code__ is that.__code__  # each run makes its own lambda
    return token(this) == token(that)


def _cotangent(like: Tensor, seed: int) -> Tensor:
    draws = torch.rand(
        like.shape, generator=torch.Generator().manual_seed(seed), device="cpu", dtype=torch.float32
    )
    return (draws + 0.5).to(like.device, like.dtype)
