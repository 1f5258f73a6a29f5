"""Keeping invented inputs from a GPU kernel that would assert on them.

A CPU kernel raises on an index out of range. A CUDA kernel asserts, and that ends all work in the process.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from gradgauge.case.model_copy import preserved
from gradgauge.compat import TorchDispatchMode
from gradgauge.objects import pytree
from gradgauge.steps.call import Call
from gradgauge.steps.derivatives import Forward
from gradgauge.steps.interpreter import PLAIN, Interpreter, Variation
from gradgauge.steps.observation import Observation

_ASSERT_ON_VALUES = ("binary_cross_entropy", "multinomial", "bernoulli", "bernoulli_", "_assert_async")


class OnCpuFirst(TorchDispatchMode):
    """Runs each op that takes indices, or asserts on its values, on copies on the CPU before the real one."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        has_indices = any(x.dtype in (torch.int32, torch.int64) for x in pytree.tensors((args, kwargs)))
        may_assert = has_indices or op.overloadpacket.__name__ in _ASSERT_ON_VALUES
        if may_assert and not op.is_view and not {"device", "generator"} & set(kwargs):
            on_cpu, named = pytree.map_tensors(lambda x: x.to("cpu", copy=True), (args, kwargs))
            with suppress(NotImplementedError), torch.random.fork_rng([]):  # some ops have no CPU kernel
                op(*on_cpu, **named)
        return op(*args, **kwargs)


def rehearsed(interpreter: Interpreter, call: Call, variation: Variation = PLAIN) -> Observation:
    """Run the call, unless it is invented and its forward raises when it is rehearsed."""
    if call.invented and interpreter.prepared.device.type != "cpu":
        forwards = tuple(step for step in call.steps if isinstance(step, Forward))
        with preserved(interpreter.state()), interpreter.model_copy.rewinding():
            rehearsal = interpreter.run(replace(call, steps=forwards), Variation(around=OnCpuFirst))
        if rehearsal.error:
            return rehearsal
    return interpreter.run(call, variation)
