"""Checking a trace, forward and backward, against an eager run: when it is new, and now and then after."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects.generators import unshared
from gradgauge.engines.symbols import Sizes
from gradgauge.errors import Unfit
from gradgauge.joint.autograd.derive import TracedGraph
from gradgauge.joint.call import CallInputs
from gradgauge.joint.capture.eager_run import EagerRun, Mismatch, paired, run_in_eager
from gradgauge.joint.capture.substitute import StandIns
from gradgauge.joint.capture.unread import WasRead
from gradgauge.joint.epilogue.plan import Boundary, Input
from gradgauge.joint.epilogue.templates import CallEffects, Plain
from gradgauge.joint.guards.tensors import TensorGuard
from gradgauge.joint.ir.agreement import Replay
from gradgauge.joint.ir.lines import Refusal, Stopped, located
from gradgauge.joint.ir.program import Instruction, Program, constant_at
from gradgauge.joint.record.interception import UsesGrads
from gradgauge.joint.record.recorder import Recorder
from gradgauge.joint.trace import BoundTrace

_DIGITS = 0.6


@dataclass(frozen=True)
class Verifier:
    """`backward` is that of the outputs which eager has too."""

    recorder: Recorder
    traced: TracedGraph
    backward: TracedGraph | None
    boundary: Boundary
    effects: CallEffects
    inputs: Sequence[Input]
    allowed: Collection[int]
    defers_hooks: bool

    @cached_property
    def numbers(self) -> list[int]:
        return [*self.traced.numbers, *(self.backward.numbers if self.backward else ())]

    @cached_property
    def cut(self) -> tuple[Program, list[int]]:
        return self.recorder.joint_graph.cut([*self.numbers, *self.traced.forced])

    @property
    def program(self) -> Program:
        return self.cut[0]

    def constants_of(self, step: Instruction) -> list[Any]:
        """The constant tensors that one of the program's ops reads."""
        constants, taken = self.recorder.found.constants, self.cut[1]
        return [constants[taken[n]] for n in step.reads if taken[n] in constants]

    def difference(self, call: CallInputs, guards: Sequence[TensorGuard], plan: BoundTrace) -> str | None:
        """Run the Python code on copies, and say in what the trace differs from it for this call."""
        with compat.isolated(), unshared():
            try:
                eager = run_in_eager(call, guards, StandIns(self.allowed), self.defers_hooks)
                values = list(eager.inputs)
                self.verify(eager, values, plan.trace.extend(values, call, plan.sizes))
            except Mismatch as mismatch:
                return f"{mismatch}{located(mismatch.line)}"
            except (WasRead, UsesGrads, Refusal, Stopped, Unfit):
                return "it takes another path"
        return None

    def verify(self, eager: EagerRun, values: Sequence[Tensor], sizes: Sizes) -> None:
        """Raises `Mismatch`. `values` are the inputs, and then the prologues' results."""
        traced, backward = self.traced, self.backward
        known = {number: constant_at(sizes, x) for number, x in self.recorder.found.constants.items()}
        known.update(zip(traced.inputs, values, strict=True))
        expected = self._eager_outputs(eager, sizes)
        labels = ["a result"] * len(expected)
        for write in self.boundary.writes:
            labels[write.output] = f"the new value of {self._name(write.input)}"
        if backward:
            cotangents, gradients = self._eager_gradients(backward, expected, eager)
            known.update(zip(backward.inputs, cotangents, strict=True))
            labels += [
                f"the gradient of {self._name(traced.reached[n].number)}" for n in backward.answers or ()
            ]
            expected += gradients
        program, taken = self.cut
        replay = Replay(program, [known[number] for number in taken[: len(program.inputs)]], sizes)
        if found := replay.first_mismatch(replay.run(), expected, _DIGITS):
            step = self.recorder.joint_graph.values[self.numbers[found[0]]].step
            raise Mismatch(f"{labels[found[0]]} is {found[1]}", step.line if step else None)

    def _name(self, number: int) -> str:
        return self.inputs[number].name if number < len(self.inputs) else "a result"

    def _eager_outputs(self, eager: EagerRun, sizes: Sizes) -> list[Tensor | None]:
        expected: list[Tensor | None] = [None] * len(self.traced.outputs)
        twins = list(zip((x.fake for x in self.inputs), eager.copies, strict=True))
        for mine, theirs in paired(self.effects, eager.called.effects, sizes):
            fake = self.boundary.cut_off.get(mine.place, self.traced.outputs[mine.place])
            if isinstance(theirs, Plain):
                expected[mine.place] = torch.tensor(theirs.value, dtype=fake.dtype, device=fake.device)
            else:
                expected[mine.place] = output = eager.called.outputs[theirs.place]
                twins.append((fake, output))
                if output.requires_grad != fake.requires_grad:
                    raise Mismatch(f"a result has requires_grad={fake.requires_grad}")
        memories = {(self.recorder.binding(fake).memory, compat.memory_of(real)) for fake, real in twins}
        if any(len({pair[side] for pair in memories}) != len(memories) for side in (0, 1)):
            raise Mismatch("its results share memory in another way than eager's")
        written = {write.input: write for write in self.boundary.writes}
        for place, (before, after) in enumerate(zip(eager.inputs, eager.copies, strict=True)):
            if place in written:
                expected[written[place].output] = after
            elif not (torch.equal(before, after) or _same_with_nans(before, after)):
                raise Mismatch(f"eager changes {self._name(place)} in a way that cannot be traced")
        return expected

    def _eager_gradients(
        self, backward: TracedGraph, outputs: Sequence[Tensor | None], eager: EagerRun
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Seeded cotangents, and eager's gradient for each that the traced backward gives."""
        given = [y for place in self.boundary.seeded if (y := outputs[place]) is not None]
        leaves = {**dict(enumerate(eager.leaves)), **{n: outputs[p] for p, n in self.traced.kept.items()}}
        wanted = {n: x for n, x in leaves.items() if x is not None and x.requires_grad and x.is_leaf}
        cotangents, found = eager.gradients(given, list(wanted.values()))
        gradients = {n: gradient for n, gradient in zip(wanted, found, strict=True) if gradient is not None}
        answered = [self.traced.reached[n].number for n in backward.answers or ()]
        for number in set(gradients) ^ set(answered):
            if leaves[number] is not None:
                raise Mismatch(f"only one of them has a gradient for {self._name(number)}")
        return cotangents, [gradients.get(number) for number in answered]  # type: ignore[misc]


def _same_with_nans(before: Tensor, after: Tensor) -> bool:
    return before.shape == after.shape and bool(((before == after) | (before != before)).all())
