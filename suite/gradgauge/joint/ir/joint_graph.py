"""One growing graph that holds a forward and every derivative traced from it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.engines.symbols import frozen
from gradgauge.joint.ir.lines import SourceLine
from gradgauge.joint.ir.program import VIEW, Instruction, Program, Ref, Spec, kernel
from gradgauge.joint.ir.sizes import Order, leaves, mapped, order_of

_PURE = ("aten.", "prims.")


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that never changes. An input has no `step`; a view has the `base` that owns its memory."""

    number: int
    fake: Tensor
    step: Instruction | None = None
    base: "Value | None" = None


class JointGraph:
    def __init__(self) -> None:
        self.values: list[Value] = []
        self.drawn: list[Value] = []
        self._known: dict[str, Any] = {}

    def add_input(self, fake: Tensor) -> Value:
        self.values.append(Value(len(self.values), fake))
        return self.values[-1]

    def add(
        self, op: compat.OpOverload, args: Sequence[Any], kwargs: Any, line: SourceLine | None, draw: str = ""
    ) -> Any:
        """The values that an op makes of others. An op that was recorded before is not recorded again.

        `draw` names the state of the random generator, for an op that draws from it.
        """
        name = str(op)
        plain = mapped(
            lambda leaf: Ref(leaf.number) if isinstance(leaf, Value) else frozen(leaf), [args, kwargs]
        )
        key = f"{name}{plain}{draw}"
        if key in self._known:
            return self._known[key]
        fakes = mapped(lambda leaf: leaf.fake if isinstance(leaf, Value) else leaf, [args, kwargs])
        made = kernel(name)(*fakes[0], **fakes[1])
        numbers = iter(range(len(self.values), len(self.values) + len(leaves(made))))
        results = tuple(next(numbers) if isinstance(fake, Tensor) else None for fake in leaves(made))
        shapes = tuple(list(map(frozen, x.shape)) if isinstance(x, Tensor) else None for x in leaves(made))
        step = Instruction(name, plain[0], plain[1], results, bool(draw), line, shapes)
        base = (args[0].base or args[0]) if op.is_view else None

        def recorded(fake: Any) -> Any:
            if not isinstance(fake, Tensor):
                return fake
            self.values.append(Value(len(self.values), fake, step, base))
            if draw:
                self.drawn.append(self.values[-1])
            return self.values[-1]

        values = mapped(recorded, made)
        if name.startswith(_PURE):
            self._known[key] = values
        return values

    def reshaped_from(self, value: Value) -> Value:
        return self.values[value.step.reads[0]] if value.step and value.step.op == VIEW else value

    def ancestry(self, outputs: Iterable[int], given: Collection[int] = ()) -> set[int]:
        """The values that computing `outputs` passes through, as far back as inputs and `given` ones."""
        found, waiting = set(), list(outputs)
        while waiting:
            if (number := waiting.pop()) not in found:
                found.add(number)
                if (step := self.values[number].step) and number not in given:
                    waiting += step.reads
        return found

    def cut(
        self, outputs: Sequence[int], given: Collection[int] = (), orders: Sequence[Order] = ()
    ) -> tuple[Program, list[int]]:
        """The program that computes `outputs`, and this graph's number for each of its values, inputs first.

        It is numbered afresh, so that the same computation gives the same program on any joint graph.
        `orders` lays out the first outputs; the rest stay as they come.
        """
        needed = [self.values[number] for number in sorted(self.ancestry(outputs, given))]
        steps = {id(v.step): v.step for v in needed if v.step and v.number not in given}.values()
        taken = {value.number for value in needed if not value.step or value.number in given}
        read = dict.fromkeys([*(number for step in steps for number in step.reads), *outputs])
        inputs = [number for number in read if number in taken]
        renumbered = {number: place for place, number in enumerate(inputs)}

        def moved(step: Instruction) -> Instruction:
            args, kwargs = mapped(
                lambda leaf: Ref(renumbered[leaf.number]) if isinstance(leaf, Ref) else leaf,
                [step.args, step.kwargs],
            )
            results = tuple(
                renumbered.setdefault(number, len(renumbered))
                if number in read and number not in taken
                else None
                for number in step.results
            )
            return replace(step, args=args, kwargs=kwargs, results=results)

        program = Program(
            tuple(spec_of(self.values[number].fake) for number in inputs),
            tuple(map(moved, steps)),
            tuple(renumbered[number] for number in outputs),
            (*orders, *(order_of(self.values[number].fake) for number in outputs[len(orders) :])),
        )
        return program, list(renumbered)


def spec_of(tensor: Tensor) -> Spec:
    return Spec(tuple(map(frozen, tensor.shape)), order_of(tensor), tensor.dtype, torch.device(tensor.device))
