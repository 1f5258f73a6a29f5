"""The step that is timed: one forward and, where an output requires grad, one backward."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gradgauge.backends.base import Backend
from gradgauge.backends.eager import Eager
from gradgauge.base.objects import pytree
from gradgauge.base.util import devices
from gradgauge.case.prepared import PreparedCase
from gradgauge.runner.compiling import compile_copy
from gradgauge.runner.timing import Timed, race, timed
from gradgauge.steps.call import Call
from gradgauge.steps.frame import Setup
from gradgauge.steps.interpreter import Interpreter
from gradgauge.steps.standalone import cotangent

GIVEN = Call("timed")
_WARM_UP_CALLS = 3  # TorchScript has fused the backward by the third


def timed_on(device: torch.device, work: Callable[[], object]) -> Timed:
    """Like `timed`, but it waits for the device to finish."""

    def finished() -> None:
        work()
        devices.synchronize(device)

    return timed(finished)


@dataclass
class TimedStep:
    """Calling it runs the step and returns its duration. Copying the arguments is not counted."""

    interpreter: Interpreter
    switches: Callable[[], AbstractContextManager[object]]
    call: Call
    compile_seconds: float = 0.0
    _setup: Setup | None = None
    _cotangents: list[Tensor] = field(default_factory=list)

    @classmethod
    def of(
        cls, prepared: PreparedCase, backend: Backend, call: Call = GIVEN, warmup: int = _WARM_UP_CALLS
    ) -> "TimedStep":
        """Compiled and warm."""
        contender = compile_copy(prepared, backend, call)
        step = cls(contender.interpreter, backend.switches, call)
        durations = [step() for _ in range(warmup)]
        step.compile_seconds = contender.seconds + sum(durations) - len(durations) * min(durations)
        return step

    def switched_to(self, call: Call) -> "TimedStep":
        """The same compiled object, called in another state."""
        return TimedStep(self.interpreter, self.switches, call)

    def __call__(self) -> float:
        interpreter, device = self.interpreter, self.interpreter.prepared.device
        with interpreter.model_copy.installed(), self.switches():
            self._setup = self._setup or interpreter.set_up(self.call)
            inputs = self._setup.arguments()
            devices.synchronize(device)
            started = time.perf_counter()
            with self.call.grad_mode():
                result = interpreter.fn(*inputs.args, **inputs.kwargs)
                result = interpreter.model_copy.loss(result) if interpreter.model_copy.loss else result
            outputs = [tensor for tensor in pytree.tensors(result) if tensor.requires_grad]
            # A frozen potential's energy requires grad too, but in nothing that its caller holds.
            if outputs and any(leaf.requires_grad for leaf in self._setup.leaves.values()):
                torch.autograd.backward(outputs, self._cotangents_for(outputs))
            devices.synchronize(device)
            seconds = time.perf_counter() - started
            for leaf in self._setup.leaves.values():
                leaf.grad = None
        return seconds

    def _cotangents_for(self, outputs: list[Tensor]) -> list[Tensor]:
        if [weights.shape for weights in self._cotangents] != [output.shape for output in outputs]:
            self._cotangents = [cotangent(0, "timed", out.shape, out.dtype).to(out.device) for out in outputs]
        return self._cotangents


def measure(
    prepared: PreparedCase,
    backend: Backend,
    seconds: float,
    stretches: int,
    first_compile: float,
    autocast: tuple[str, str] | None = None,
    wait_for_turn: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """The fields of a timing. `first_compile` is what compiling took before it had filled the caches."""
    call = replace(GIVEN, autocast=autocast)
    with devices.one_precision(prepared.device, backend.uses_tf32()) as tf32:
        baseline, contender = TimedStep.of(prepared, Eager(), call), TimedStep.of(prepared, backend, call)
        compiling = 0.0 if isinstance(backend, Eager) else max(contender.compile_seconds, first_compile)
        wait_for_turn()
        return {**_against_eager(baseline, contender, seconds, stretches, compiling), "tf32": tf32}


def _against_eager(
    baseline: TimedStep, contender: TimedStep, seconds: float, stretches: int, compile_seconds: float
) -> dict[str, Any]:
    prepared = baseline.interpreter.prepared
    # Where a weight happens to lie in memory is worth up to a percent, so both sides use the same ones.
    baseline.interpreter.model_copy.share_equal_weights(contender.interpreter.model_copy)
    result = race(baseline, contender, seconds, stretches)
    saved = result.contender_seconds * (result.speedup - 1)
    in_products = devices.seconds_in_products(baseline, prepared.device)
    repays = result.interval[0] > 1 and compile_seconds > 0
    return {
        "seconds": result.contender_seconds,
        "eager_seconds": result.baseline_seconds,
        "speedup": result.speedup,
        "speedup_interval": result.interval,
        "sway": result.sway,
        "compile_seconds": compile_seconds,
        "calls_to_repay": math.ceil(compile_seconds / saved) if repays else None,
        "peak_bytes": devices.peak_bytes(contender, prepared.device),
        "eager_peak_bytes": devices.peak_bytes(baseline, prepared.device),
        "product_share": in_products and min(1.0, in_products / result.baseline_seconds),
        "rounds": result.rounds,
        "threads": torch.get_num_threads(),
    }
