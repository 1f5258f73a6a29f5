"""Replaying a build as a CUDA graph, with no copies and no result that a later call overwrites.

A CUDA graph reads and writes fixed addresses. So it is replayed only for inputs that lie where they lay at
its capture, and only once nobody holds its last results. The caching allocator makes both usual in a loop.
"""

import re
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradgauge import compat
from gradgauge.joint.ir.program import Program
from gradgauge.objects.threads import not_collecting, others_run_user_code
from gradgauge.util.devices import may_be_captured

Run = Callable[[list[Any]], Sequence[Tensor]]

_KEPT = 4  # each has a memory pool of its own
_FREE_CAPTURES, _REPLAYS_THAT_PAY = 8, 256
# A failed capture leaves the generator unusable, so what may call the host unseen by torch is never tried.
_UNFIT = re.compile(r"^(?!aten\.|prims\.)|linalg|cholesky|solve|lu_|geqrf|ormqr|sparse")


def can_be_captured(program: Program) -> bool:
    devices = {spec.device for spec in program.inputs}
    devices |= {torch.device(step.kwargs["device"]) for step in program.steps if step.kwargs.get("device")}
    return {x.type for x in devices} == {"cuda"} and not any(_UNFIT.search(x.op) for x in program.steps)


@cache
def _side_stream(device: int) -> Any:
    """One for all captures, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


class _Captured:
    def __init__(self, run: Run, inputs: list[Any], key: tuple[int, ...]) -> None:
        self.key, self._graph = key, torch.cuda.CUDAGraph()
        own, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
        side.wait_stream(own)
        with ExitStack() as undo:
            undo.callback(own.wait_stream, side)
            undo.enter_context(not_collecting())  # freeing another graph would spoil the capture
            undo.enter_context(torch.cuda.stream(side))
            self._graph.capture_begin(capture_error_mode="thread_local")
            undo.callback(self._graph.capture_end)
            # An op that waits for the device then raises before the driver sees it.
            undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")
            self._outputs = run(list(inputs))
        self._memory = [output.untyped_storage() for output in self._outputs]
        self._when_free = self._state()

    def _state(self) -> list[tuple[int, int]]:
        return [(compat.users_of(memory), memory.data_ptr()) for memory in self._memory]

    def is_free(self) -> bool:
        return self._state() == self._when_free

    def replay(self) -> list[Tensor]:
        self._graph.replay()
        # A list of past losses must not keep the graph from being replayed.
        return [output.detach() if output.dim() else output.clone() for output in self._outputs]


class CudaGraphs:
    """The captures of one build."""

    def __init__(self) -> None:
        self._kept: list[_Captured] = []
        self._credit: float = _FREE_CAPTURES
        self._lock = threading.Lock()

    def replayed(self, run: Run, inputs: list[Any]) -> list[Tensor] | None:
        """What `run` gives, or None if this call must launch its kernels itself."""
        if may_be_captured() or torch.is_inference_mode_enabled():
            return None
        key = tuple([x if type(x) is int else x.data_ptr() for x in inputs])
        with self._lock:
            found = next((x for x in self._kept if x.key == key and x.is_free()), None)
            if not (found := found or self._captured(run, inputs, key)):
                return None
            self._credit = min(_FREE_CAPTURES, self._credit + 1 / _REPLAYS_THAT_PAY)
            return found.replay()

    def _captured(self, run: Run, inputs: list[Any], key: tuple[int, ...]) -> _Captured | None:
        devices = {x.device.index for x in inputs if type(x) is not int}
        # During a capture, another thread could neither draw random numbers nor wait for the device.
        if self._credit < 1 or devices != {torch.cuda.current_device()} or others_run_user_code():
            return None
        self._credit -= 1
        try:
            self._kept = [_Captured(run, inputs, key), *self._kept][:_KEPT]
        except RuntimeError:
            self._credit = 0
            return None
        return self._kept[0]
