"""Keeping invented inputs from a GPU kernel that would assert on them.

A CPU kernel raises on an index out of range. A CUDA kernel asserts, and that ends all work in the process.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from gradgauge.base.compat import TorchDispatchMode
from gradgauge.base.objects import pytree
from gradgauge.steps.call import Call
from gradgauge.steps.derivatives import Forward
from gradgauge.steps.interpreter import PLAIN, Interpreter, Variation
from gradgauge.steps.observation import Observation

_ASSERT_ON_VALUES = ("binary_cross_entropy", "bernoulli", "multinomial", "poisson", "masked_scatter")


def _may_assert(op: Any, operands: Any) -> bool:
    # Another library's op may refuse CPU tensors in any way, which would read as a refusal of the input.
    if op.namespace != "aten" or op.is_view:
        return False
    name = op.overloadpacket.__name__.removesuffix("_")
    has_indices = any(x.dtype in (torch.int32, torch.int64) for x in pytree.tensors(operands))
    return has_indices or name in (*_ASSERT_ON_VALUES, "_assert_async")


class OnCpuFirst(TorchDispatchMode):
    """Runs each op that takes indices, or asserts on its values, on copies on the CPU before the real one."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" not in kwargs and _may_assert(op, (args, kwargs)):
            named = {name: value for name, value in kwargs.items() if name != "generator"}  # it is the GPU's
            on_cpu, named = pytree.map_tensors(lambda x: x.to("cpu", copy=True), (args, named))
            with suppress(NotImplementedError), torch.random.fork_rng([]):  # some ops have no CPU kernel
                op(*on_cpu, **named)
        return op(*args, **kwargs)


def rehearsed(interpreter: Interpreter, call: Call, variation: Variation = PLAIN) -> Observation:
    """Run the call, unless its values are invented or adjusted and its forward raises in a rehearsal."""

    @contextmanager
    def around() -> Iterator[None]:
        with OnCpuFirst(), variation.around():
            yield

    forwards = tuple(step for step in call.steps if isinstance(step, Forward))
    if forwards and (call.invented or variation.adjust) and interpreter.prepared.device.type != "cpu":
        spare = interpreter.model_copy.copy()  # a forward may fill a cache, or draw from its own generator
        rehearsal = replace(interpreter, model_copy=spare, fn=spare.fn).run(
            replace(call, steps=forwards), replace(variation, around=around)
        )
        if rehearsal.error:
            return rehearsal
    return interpreter.run(call, variation)
