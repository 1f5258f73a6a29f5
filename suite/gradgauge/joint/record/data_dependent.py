"""Real values for a trace that needs them: the joint graph so far is run on the call's own inputs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gradgauge import compat
from gradgauge.compat import symbol_of
from gradgauge.engines.symbols import Size, frozen
from gradgauge.joint.ir.agreement import Replay
from gradgauge.joint.ir.joint_graph import Value
from gradgauge.joint.ir.lines import refusal
from gradgauge.joint.ir.program import Instruction, Ref
from gradgauge.joint.ir.prologue import EagerPrologue
from gradgauge.joint.ir.sizes import leaves, mapped
from gradgauge.joint.record.recorder import Recorder
from gradgauge.objects.pytree import is_inexact


@dataclass
class RealValues:
    """Answers a recorder's questions.

    Attributes:
        real: The inputs and the prologues' results, by the number of their value.
        moving: The inputs that are expected to differ from call to call.
        examples: This call's value of each symbolic size.
        symbolic: Whether a size that depends on the data may be symbolic.
    """

    recorder: Recorder
    real: dict[int, Tensor]
    moving: Collection[int]
    examples: dict[str, int]
    symbolic: bool
    prologues: list[EagerPrologue] = field(default_factory=list)
    _first_draw: Tensor = field(default_factory=torch.get_rng_state)

    def known(self) -> dict[int, Tensor]:
        return {**self.real, **self.recorder.found.constants}

    def number(self, value: Value) -> Any:
        joint_graph = self.recorder.joint_graph
        drawn = [value.number for value in joint_graph.drawn]
        if is_inexact(value.fake) and joint_graph.ancestry([value.number]) & {*self.moving, *drawn}:
            cause = "Python needs the value of a float that changes from call to call"
            raise refusal(cause, "Keep it a tensor, or return it and use it outside the compiled function")
        program, numbers = joint_graph.cut([value.number, *drawn])
        known = self.known()
        with compat.isolated(), torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._first_draw)
            return (
                Replay(program, [known[n] for n in numbers[: len(program.inputs)]], self.examples)
                .run()[0]
                .item()
            )

    def results(self, op: compat.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        """New fake inputs for the results of an op whose sizes depend on the data."""
        read = [leaf.number for leaf in leaves([args, kwargs]) if isinstance(leaf, Value)]
        program, numbers = self.recorder.joint_graph.cut(read)
        if program.draws:
            raise refusal(
                f"the size of {op}'s result depends on a random draw", "Draw outside and pass it in"
            )
        refs = iter(map(Ref, program.outputs))
        plain = mapped(lambda leaf: next(refs) if isinstance(leaf, Value) else frozen(leaf), [args, kwargs])
        results = tuple(range(len(numbers), len(numbers) + len(compat.schema(op).returns)))
        step = Instruction(str(op), plain[0], plain[1], results)
        program = replace(
            program, steps=(*program.steps, step), outputs=results, orders=(None,) * len(results)
        )
        places, constants = list(self.real), self.recorder.found.constants
        feed = [constants[n] if n in constants else places.index(n) for n in numbers[: len(program.inputs)]]
        with compat.isolated():
            made = EagerPrologue(program, feed, ()).compute(list(self.real.values()), self.examples)
        fakes, shapes = [], []
        for tensor in made:
            shape: list[Any] = list(tensor.shape)
            if self.symbolic and shape and shape[0] > 1:
                shape[0] = compat.new_size(self.recorder.mode, f"data{len(self.real)}", shape[0])
                self.examples[repr(Size(symbol_of(shape[0])))] = len(tensor)
            shapes.append(tuple(map(frozen, shape)))
            fakes.append(self.recorder.new_input(shape, None, tensor))
            self.real[self.recorder.binding(fakes[-1]).memory.value.number] = tensor
        self.prologues.append(EagerPrologue(program, feed, shapes))
        return fakes
