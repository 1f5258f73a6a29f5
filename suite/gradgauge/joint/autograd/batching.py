"""Running a program inside `torch.func` transforms: under vmap, its batched form is traced and built."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects.generators import unshared
from gradgauge.engines.base import Decompositions
from gradgauge.engines.symbols import Sizes
from gradgauge.joint.autograd.executable import LOCK, Executable
from gradgauge.joint.autograd.guard import GUARD
from gradgauge.joint.ir.lines import as_refusal
from gradgauge.joint.ir.program import Program
from gradgauge.joint.ir.sizes import with_layout
from gradgauge.joint.record.recorder import Recorder


@dataclass(frozen=True)
class BatchedProgram:
    """An executable whose program has ops that vmap knows, and not yet the engine's decompositions."""

    executable: Executable
    sizes: Sizes

    def restated(
        self, inputs: Any, decompositions: Decompositions, batch: tuple[Any, ...] | None = None
    ) -> tuple["BatchedProgram", list[int], Any]:
        """The job for these inputs, which of them it takes, and each output's batch dimension."""
        source = self.executable
        key = (batch, tuple(size for size in self.sizes.items() if size[0] != GUARD))
        if key not in source.batched:
            with LOCK, compat.isolated(), unshared(), torch.no_grad(), compat.no_autocast():
                try:
                    program, feed, out_dims = _rerecorded(
                        source.program, inputs, self.sizes, decompositions, batch
                    )
                except Exception as error:
                    raise as_refusal(error) from error
            source.batched[key] = (
                BatchedProgram(source.build_cache.executable(program, source.visible), {}),
                feed,
                out_dims,
            )
        return source.batched[key]


def _rerecorded(
    program: Program, inputs: Any, sizes: Sizes, decompositions: Decompositions, batch: tuple[Any, ...] | None
) -> tuple[Program, list[int], Any]:
    def run(*tensors: Tensor) -> list[Tensor]:
        return program.run(tensors, sizes)

    recorder = Recorder(decompositions)
    fakes = [recorder.new_input(tensor.shape, None, tensor) for tensor in inputs]
    with recorder.recording():
        outputs, out_dims = compat.restore_vmap(run, *batch)(*fakes) if batch else (run(*fakes), None)
    restated, numbers = recorder.joint_graph.cut([recorder.value(tensor).number for tensor in outputs])
    return replace(restated, asserts=program.asserts), numbers[: len(restated.inputs)], out_dims


class BatchedRun(torch.autograd.Function):
    """Not differentiable: a `Function` only so that vmap asks it how to batch."""

    @staticmethod
    def forward(job: BatchedProgram, *inputs: Tensor) -> tuple[Tensor, ...]:
        final, feed, _ = job.restated(inputs, job.executable.build_cache.decompositions())
        dense = [with_layout(inputs[n], None) for n in feed]
        outputs = tuple(final.executable(dense, {}))
        final.executable.program.require_asserts(outputs)
        return outputs

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, job: BatchedProgram, *inputs: Tensor) -> tuple[Any, Any]:
        batched, feed, out_dims = job.restated(
            inputs, {}, (tuple(in_dims[1:]), info.batch_size, info.randomness)
        )
        return BatchedRun.apply(batched, *(inputs[n] for n in feed)), tuple(out_dims)
