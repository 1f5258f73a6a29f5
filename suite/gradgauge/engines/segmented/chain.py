"""Runs a split graph's segments one after another."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from gradgauge.base.compat import symbol_of
from gradgauge.engines.segmented.blocks import Piece
from gradgauge.engines.segmented.nodes import constant, is_size, placeholders, results

# It takes the inputs as a list and, if sizes are symbolic, their values by name.
Run = Callable[..., Sequence[Any]]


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
        symbols: The name of each input that is a symbolic size, by position.
    """

    rest: tuple[Any, ...]
    steps: tuple[_Step, ...]
    outputs: tuple[int, ...]
    constant_outputs: tuple[int, ...]
    symbols: Mapping[int, str]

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
        symbols = {at: str(symbol_of(node.meta["val"])) for at, node in enumerate(inputs) if is_size(node)}
        return cls(tuple(rest), tuple(reversed(steps)), tuple(outputs), tuple(constant_outputs), symbols)

    def chain(self, runs: Sequence[Run], has_formulas: bool = False) -> Run:
        """`has_formulas` says that the runs take the values of symbolic sizes."""
        stages = list(zip(self.steps, runs, strict=True))

        def run(inputs: list[Any]) -> list[Any]:
            values = [*inputs, *self.rest]
            inputs.clear()
            sizes = [{name: values[at] for at, name in self.symbols.items()}] if has_formulas else []
            for step, segment in stages:
                taken = [values[slot] for slot in step.reads]
                for slot in step.frees:
                    values[slot] = None
                for slot, value in zip(step.writes, segment(taken, *sizes), strict=True):
                    values[slot] = value
            outputs = [values[slot] for slot in self.outputs]
            for position in self.constant_outputs:
                outputs[position] = outputs[position].clone()
            return outputs

        return run
