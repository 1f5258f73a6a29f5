"""Recording one call of the joint or the hybrid route, once it no longer traces."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gradgauge import joint
from gradgauge.base.compat import CaptureError, TorchDispatchMode
from gradgauge.deploying.dry_run.example import Example, ExampleRun
from gradgauge.deploying.dry_run.outside import EagerLines, OutsideOps
from gradgauge.deploying.dry_run.recording import Recording
from gradgauge.deploying.dry_run.split_only import SplitOnlyEngine, SplitOnlyHybrid, autograd_backward
from gradgauge.errors import UsageError, summarise, user_line

_MOST_WARM_UP_CALLS = 4
_UNLISTED = "so the ops that it runs outside its graphs are in no segment."


class TracedRoute(ABC):
    run: Any

    def __init__(self, example: Example, recording: Recording) -> None:
        self._example, self._recording = example, recording

    @property
    @abstractmethod
    def _traces(self) -> int: ...

    @abstractmethod
    def _forward_and_backward(self) -> ExampleRun: ...

    def record(self) -> tuple[ExampleRun, list[str]]:
        """The first call, and a note if the recording lacks some ops."""
        recording = self._recording
        first = self._step()
        # Tracing runs ops of its own, which are no part of a call.
        for _ in range(_MOST_WARM_UP_CALLS - 1):
            traces = self._traces
            self._step()
            if self._traces == traces:
                break
        else:
            return first, [f"This model is traced again on every call, {_UNLISTED}"]
        in_engines = {segment for segment in recording.all_segments if segment.engine}
        eager = EagerLines()
        with self._example.undone():
            self._example.call(partial(eager.call, self._example.case.fn))
        recording.outside = OutsideOps(recording.add, eager.lines)
        self._step()
        recording.outside = None
        if self._traces == traces and in_engines <= set(recording.all_segments):
            return first, []
        self._step()
        return first, [f"This model runs differently under a dispatch mode, {_UNLISTED}"]

    def _step(self) -> ExampleRun:
        self._recording.restart()
        with self._example.undone():
            return self._forward_and_backward()

    def _watched(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        outside = self._recording.outside
        return partial(outside.call, fn) if outside else fn


class JointRoute(TracedRoute):
    def __init__(self, example: Example, recording: Recording, eager: ExampleRun) -> None:
        super().__init__(example, recording)
        self._engine, self._trained = SplitOnlyEngine(recording), list(eager.leaves)
        self.run = joint.compile(example.case.fn, engine=self._engine, fullgraph=True)

    @property
    def _traces(self) -> int:
        return self.run.stats.traces

    def _forward_and_backward(self) -> ExampleRun:
        example = self._example
        inputs = example.inputs()
        tensors = {**example.named(inputs), **example.state}
        self._engine.trained = [tensors[name] for name in self._trained]
        call = example.call(self._watched(self.run), inputs)
        self._recording.graph = "backward"
        if call.leaves and self._recording.outside:
            self._watched_backward(call)
        elif call.leaves:
            call.gradients(call.cotangents())
        return call

    def _watched_backward(self, call: ExampleRun) -> None:
        """The case's loss is no part of the model, so the backward is watched from the outputs on."""
        ends, cotangents = call.ends, call.cotangents()
        if self._example.case.loss:
            outputs = list({id(output): output for output in call.outputs if output.requires_grad}.values())
            found = torch.autograd.grad(ends, outputs, cotangents, True, allow_unused=True) if outputs else ()
            ends = [output for output, each in zip(outputs, found, strict=True) if each is not None]
            cotangents = [each for each in found if each is not None]
        if ends:
            self._watched(replace(call, ends=ends).gradients)(cotangents)


class HybridRoute(TracedRoute):
    def __init__(self, example: Example, recording: Recording) -> None:
        if not hasattr(TorchDispatchMode, "ignore_compile_internals"):
            raise UsageError(
                f"Dynamo in torch {torch.__version__} compiles nothing while the dry run watches its ops. "
                "Upgrade torch, or use the joint route."
            )
        super().__init__(example, recording)
        self.run = SplitOnlyHybrid(example.case.fn, recording)

    @property
    def _traces(self) -> int:
        return self.run.graphs + self.run.facts()["builds"]

    def _forward_and_backward(self) -> ExampleRun:
        try:
            call = self._example.call(self._watched(self.run))
        except CaptureError as error:
            where = f" at {line}" if (line := user_line(error)) else ""
            raise UsageError(
                f"The hybrid route cannot trace this model: {summarise(error).rstrip('.')}{where}. "
                "Move that step out of the model, or use the joint route."
            ) from error
        self._recording.graph = "backward"
        if call.leaves:
            autograd_backward(call, self._recording)
        return call
