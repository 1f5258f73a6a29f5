"""Real values for a trace that needs them: the joint graph so far is run on the call's own inputs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.compat import symbol_of
from gradgauge.base.objects.pytree import is_inexact
from gradgauge.engines.symbols import Size, frozen
from gradgauge.joint.ir.agreement import Replay
from gradgauge.joint.ir.joint_graph import Value
from gradgauge.joint.ir.lines import current_line, refusal
from gradgauge.joint.ir.program import Instruction, Program, Ref, Scalar, constant_at
from gradgauge.joint.ir.prologue import INTEGER_OFFSET, DefinedSize, EagerPrologue
from gradgauge.joint.ir.sizes import leaves, mapped
from gradgauge.joint.record.recorder import Recorder


@dataclass
class RealValues:
    """Answers a recorder's questions.

    Attributes:
        real: The inputs and the prologues' results, by the number of their value.
        moving: The inputs that are expected to differ from call to call: arguments and weights.
        written: The inputs that the call changes, such as a count of steps.
        examples: This call's value of each symbolic size and changing number.
        symbolic: Whether a size that depends on the data may be symbolic.
        integers: Which integers from the data are symbolic: all, none, or for None those that are likely
            to change and cheap to compute before the graph.
    """

    recorder: Recorder
    real: dict[int, Tensor]
    moving: Collection[int]
    written: Collection[int]
    examples: dict[str, Any]
    symbolic: bool
    integers: bool | None
    prologues: list[EagerPrologue | DefinedSize] = field(default_factory=list)
    _first_draw: Tensor = field(default_factory=lambda: torch.get_rng_state())
    _symbols: dict[int | str, Any] = field(default_factory=dict)
    _measured: list[int] = field(default_factory=list)

    def changes(self, value: Value) -> bool:
        scalars = [n for n, x in self.recorder.found.constants.items() if isinstance(x, Scalar)]
        sources = {*self.moving, *self.written, *self._measured, *scalars}
        return bool(self.recorder.joint_graph.ancestry([value.number]) & sources)

    def number(self, value: Value) -> Any:
        joint_graph = self.recorder.joint_graph
        drawn = [value.number for value in joint_graph.drawn]
        if is_inexact(value.fake) and joint_graph.ancestry([value.number]) & {*self.moving, *drawn}:
            cause = "Python needs the value of a float that changes from call to call"
            raise refusal(cause, "Keep it a tensor, or return it and use it outside the compiled function")
        program, numbers = joint_graph.cut([value.number, *drawn])
        known = {**self.real, **self.recorder.found.constants}
        with compat.isolated(), compat.no_function_modes(), torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._first_draw)
            inputs = [constant_at(self.examples, known[n]) for n in numbers[: len(program.inputs)]]
            return Replay(program, inputs, self.examples).run()[0].item()

    def integer(self, value: Value) -> Any:
        """A symbolic integer for a value that Python reads, or None if it is to be guarded."""
        if self.integers is False or is_inexact(value.fake) or value.fake.dtype == torch.bool:
            return None
        if value.number not in self._symbols:
            joint_graph = self.recorder.joint_graph
            program, numbers = joint_graph.cut([value.number])
            is_cheap = not any(is_inexact(joint_graph.values[number].fake) for number in numbers)
            if program.draws or not (self.integers or (is_cheap and self.changes(value))):
                return None
            prologue, (made,) = self._prologue(program, numbers)
            with compat.isolated():
                example = int(made) + INTEGER_OFFSET
            if example < INTEGER_OFFSET:
                return None
            size = self._new_size(example)
            self.prologues.append(replace(prologue, symbol=repr(Size(symbol_of(size)))))
            self._symbols[value.number] = size - INTEGER_OFFSET
        return self._symbols[value.number]

    def size(self, source: str, example: int) -> Any:
        """A symbolic size for a changing integer, or None if it is to be guarded."""
        if source not in self._symbols and self.symbolic and example >= 0:
            size = self._new_size(int(example) + INTEGER_OFFSET)
            self.prologues.append(DefinedSize(repr(Size(symbol_of(size))), source, current_line()))
            self._symbols[source] = size - INTEGER_OFFSET
        return self._symbols.get(source)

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
        prologue, made = self._prologue(program, numbers)
        fakes, shapes = [], []
        for tensor in made:
            shape: list[Any] = list(tensor.shape)
            if self.symbolic and shape and shape[0] > 1:
                shape[0] = self._new_size(shape[0])
            shapes.append(tuple(map(frozen, shape)))
            fakes.append(self.recorder.new_input(shape, None, tensor))
            self._measured.append(self.recorder.binding(fakes[-1]).memory.value.number)
            self.real[self._measured[-1]] = tensor
        self.prologues.append(replace(prologue, shapes=shapes))
        return fakes

    def _prologue(self, program: Program, numbers: Sequence[int]) -> tuple[EagerPrologue, list[Tensor]]:
        places, constants = list(self.real), self.recorder.found.constants
        feed = [constants[n] if n in constants else places.index(n) for n in numbers[: len(program.inputs)]]
        prologue = EagerPrologue(program, feed, (), line=current_line())
        with compat.isolated():
            return prologue, prologue.compute(list(self.real.values()), self.examples)

    def _new_size(self, example: int) -> torch.SymInt:
        size = compat.new_size(self.recorder.mode, f"data{len(self.examples)}", example)
        self.examples[repr(Size(symbol_of(size)))] = example
        return size
