"""Runs a split graph's segments one after another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from gradgauge.engines.segmented.blocks import Piece
from gradgauge.engines.segmented.nodes import constant, placeholders, results

Run = Callable[[list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class _Step:
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    frees: tuple[int, ...]


@dataclass(frozen=True)
class Wiring:
    """Which numbered value each segment reads and writes. The graph's inputs come first.

    Attributes:
        rest: What the other values start as: None, or a constant that is an output.
        constant_outputs: Positions among the outputs of constants, which callers get a copy of.
    """

    rest: tuple[Any, ...]
    steps: tuple[_Step, ...]
    outputs: tuple[int, ...]
    constant_outputs: tuple[int, ...]

    @classmethod
    def of(cls, whole: GraphModule, pieces: Sequence[Piece]) -> "Wiring":
        inputs = placeholders(whole)
        made = [node for piece in pieces for node in piece.outputs]
        slots = {node: slot for slot, node in enumerate((*inputs, *made))}
        rest: list[Any] = [None] * len(made)
        outputs, constant_outputs = [], []
        for position, result in enumerate(results(whole)):
            if isinstance(result, Node) and result in slots:
                outputs.append(slots[result])
                continue
            outputs.append(len(inputs) + len(rest))
            rest.append(constant(whole, result) if isinstance(result, Node) else result)
            if isinstance(rest[-1], Tensor):
                constant_outputs.append(position)
        needed, steps = set(outputs), []
        for piece in reversed(pieces):
            reads = tuple(slots[node] for node in piece.inputs)
            writes = tuple(slots[node] for node in piece.outputs)
            steps.append(_Step(reads, writes, tuple(set(reads) - needed)))
            needed.update(reads)
        return cls(tuple(rest), tuple(reversed(steps)), tuple(outputs), tuple(constant_outputs))

    def chain(self, runs: Sequence[Run]) -> Run:
        stages = list(zip(self.steps, runs, strict=True))

        def run(inputs: list[Any]) -> list[Any]:
            values = [*inputs, *self.rest]
            inputs.clear()
            for step, segment in stages:
                taken = [values[slot] for slot in step.reads]
                for slot in step.frees:
                    values[slot] = None
                for slot, value in zip(step.writes, segment(taken), strict=True):
                    values[slot] = value
            outputs = [values[slot] for slot in self.outputs]
            for position in self.constant_outputs:
                outputs[position] = outputs[position].clone()
            return outputs

        return run
