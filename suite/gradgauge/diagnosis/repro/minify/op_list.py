"""A forward as a straight line of ops, any part of which can be cut out and run alone."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

SLOT = "\0"  # stands for an operand in an op's text; `repr` never writes it


@dataclass(frozen=True, eq=False)
class OpValue:
    """A tensor that the forward met.

    Attributes:
        data: What it held, in each example.
        lineage: The case's leaves that it was computed from.
        label: Its name, if it is one of those.
    """

    data: tuple[Tensor, ...]
    device: str
    requires_grad: bool
    is_leaf: bool
    lineage: frozenset[str]
    label: str | None

    def follows(self, labels: Collection[str]) -> bool:
        """Whether it requires grad when these leaves do."""
        return self.requires_grad and (not self.lineage or not self.lineage.isdisjoint(labels))

    def can_stand_for(self, other: "OpValue") -> bool:
        mine, theirs = self.data[0], other.data[0]
        return (mine.shape, mine.dtype, self.requires_grad) == (
            theirs.shape,
            theirs.dtype,
            other.requires_grad,
        )


@dataclass(frozen=True, eq=False)
class Op:
    """Operands and results are indices of values.

    Attributes:
        unpacks: It returns a sequence, with one result for each member.
        context: The `with` items that it runs under.
    """

    name: str
    text: str | None
    operands: tuple[int, ...]
    results: tuple[int | None, ...]
    unpacks: bool
    context: str
    origin: str


@dataclass(frozen=True)
class Part:
    """Some of a program's ops. For each of its outputs, `outputs` names the program's that it feeds."""

    ops: Sequence[Op]
    inputs: Sequence[int]
    outputs: Sequence[tuple[int, frozenset[str]]]


@dataclass(frozen=True)
class OpList:
    ops: tuple[Op, ...]
    values: tuple[OpValue, ...]
    outputs: Mapping[str, int]

    @staticmethod
    def shared(programs: Sequence["OpList"]) -> "OpList | None":
        """One program with every example's values, if all took the same course."""
        courses = {(len(p.values), *((op.text, op.operands) for op in p.ops)) for p in programs}
        if len(courses) != 1:
            return None
        alike = zip(*(program.values for program in programs), strict=True)
        values = tuple(replace(same[0], data=tuple(value.data[0] for value in same)) for same in alike)
        return replace(programs[0], values=values)

    @cached_property
    def _feeds(self) -> dict[int, frozenset[str]]:
        feeds: dict[int, frozenset[str]] = {}
        for name, value in self.outputs.items():
            feeds[value] = feeds.get(value, frozenset()) | {name}
        for op in reversed(self.ops):
            fed = frozenset().union(*(feeds.get(result, ()) for result in op.results if result is not None))
            feeds.update({operand: feeds.get(operand, frozenset()) | fed for operand in op.operands})
        return feeds

    def part(self, kept: Collection[Op], *, bridged: bool) -> Part:
        """What the other ops gave becomes an input, and what they took becomes an output.

        If `bridged`, an op that is left out passes on an operand of its result's shape, where it has one.
        """
        stand_ins: dict[int, int] = {}
        ops = []
        for op in self.ops:
            operands = tuple(stand_ins.get(operand, operand) for operand in op.operands)
            if op in kept:
                ops.append(replace(op, operands=operands))
            elif bridged:
                for result in (result for result in op.results if result is not None):
                    fits = (each for each in operands if self.values[each].can_stand_for(self.values[result]))
                    stand_ins[result] = next(fits, result)
        made = dict.fromkeys(result for op in ops for result in op.results if result is not None)
        taken = dict.fromkeys(operand for op in ops for operand in op.operands)
        returned = [(stand_ins.get(value, value), frozenset([name])) for name, value in self.outputs.items()]
        outputs = [(value, names) for value, names in returned if value in made or value in taken]
        loose = made.keys() - taken - {value for value, _ in outputs}
        outputs += [(value, self._feeds[value]) for value in sorted(loose) if value in self._feeds]
        return Part(ops, [value for value in taken if value not in made], outputs)
