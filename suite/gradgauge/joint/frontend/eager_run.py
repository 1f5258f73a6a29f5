"""One eager run on copies, against which a new trace is checked."""

import dataclasses
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradgauge import compat
from gradgauge.engines.symbols import Sizes, at
from gradgauge.errors import is_user_file
from gradgauge.joint.frontend.output_spec import GraphOutput, Plain
from gradgauge.joint.frontend.substitute import CallInputs, CallResult, call_with_tensors
from gradgauge.joint.frontend.trace import TensorGuard
from gradgauge.joint.ir.agreement import same_draws
from gradgauge.joint.ir.lines import SourceLine, refusal
from gradgauge.joint.ir.sizes import laid_out
from gradgauge.joint.record.interception import GradSpy
from gradgauge.objects.snapshot import token
from gradgauge.objects.swapping import showing


@dataclass(frozen=True)
class EagerRun:
    """`inputs` are the values before the call. The function got `copies`, whose sources are `leaves`."""

    inputs: list[Tensor]
    leaves: list[Tensor]
    copies: list[Tensor]
    called: CallResult
    scene: Callable[[], AbstractContextManager[object]]


def run_in_eager(call: CallInputs, guards: Sequence[TensorGuard]) -> EagerRun:
    """An error from here is the function's own."""
    inputs = [compat.one_sample(tensor).detach() for tensor in call.tensors]

    def once() -> EagerRun:
        leaves: list[Tensor] = []
        for real, data, guard in zip(call.tensors, inputs, guards, strict=True):
            copy = laid_out(data, guard.order).detach().requires_grad_(guard.requires_grad)
            leaves.append(nn.Parameter(copy, guard.requires_grad) if isinstance(real, nn.Parameter) else copy)
        with torch.enable_grad():
            copies = [
                leaf if guard.is_leaf else leaf.clone() for leaf, guard in zip(leaves, guards, strict=True)
            ]
        with same_draws(inputs):
            called = call_with_tensors(call, copies, GradSpy(copies, call.grads is not None))
        return EagerRun(inputs, leaves, copies, called, partial(showing, call.state.holders, called.left))

    before = _outside_draws(call)
    eager_run = once()
    if _outside_draws(call) != before:
        cause = "it draws random numbers from Python or NumPy, which a graph would freeze"
        raise refusal(
            cause, "Draw them with torch, or outside the compiled function", _drawing_line(call, once)
        )
    return eager_run


def _outside_draws(call: CallInputs) -> bytes:
    states: list[Any] = [random.getstate(), np.random.get_state()]
    for generator in (*call.state.generators, *call.arguments.generators):
        if isinstance(generator, np.random.Generator):
            states.append(generator.bit_generator.state)
        else:
            states.append(
                generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
            )
    return pickle.dumps(states)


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
    """The trace is not what eager did. The message says where."""


def paired(traced: Any, eager: Any, sizes: Sizes) -> Iterator[tuple[GraphOutput, GraphOutput | Plain]]:
    """Walk two scripts side by side, and give each traced tensor with eager's."""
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
    elif isinstance(traced, Plain) and isinstance(eager, Plain):
        value = at(sizes, traced.value)
        if token(value) != token(eager.value):
            raise Mismatch(f"it gives {value!r} where eager gives {eager.value!r}")
    elif traced != eager:
        raise Mismatch("it returns or stores other objects than eager")


def cotangent(like: Tensor, seed: int) -> Tensor:
    draws = torch.rand(
        like.shape, generator=torch.Generator().manual_seed(seed), device="cpu", dtype=torch.float32
    )
    return (draws + 0.5).to(like.device, like.dtype)
