"""Choosing how to compute the derivatives that a function has asked for."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from itertools import combinations

from gradgauge.joint.rewrites.taylor import Direction, Index

_FEWEST_IN_A_BATCH = 3
_POINTWISE = 0.1  # what each derivative costs besides its products


@dataclass(frozen=True)
class Plan:
    """How the derivatives are computed.

    Attributes:
        columns: The columns of gradients whose values are read, by the order in which they are taken.
        sweeps_back: Whether a reverse sweep stands in for the tangents of the highest order.
        batches: The columns of a tensor whose derivatives are taken together, by its number and their order.
        hessians: The Hessians of `torch.func` whose diagonals are read, by the order in which they are taken.
    """

    columns: Collection[int]
    sweeps_back: bool
    batches: Mapping[tuple[int, int], tuple[int, ...]]
    hessians: Collection[int] = ()

    @property
    def names(self) -> list[str]:
        mode = "Taylor mode with one reverse sweep" if self.sweeps_back else "Taylor mode"
        named = {
            mode: self.columns,
            "directions in one batch": self.batches,
            "a Hessian's diagonal": self.hessians,
        }
        return [name for name, uses in named.items() if uses]

    def batched(self, index: Index) -> tuple[Index, int]:
        """The batch that holds this derivative, and its place there."""
        coordinate, (column,) = index[0]
        columns = self.batches.get((coordinate, len(index)), ())
        if len(set(index)) > 1 or column not in columns:
            return index, 0
        return (Direction(coordinate, columns),) * len(index), columns.index(column)


def cheapest(columns: Mapping[int, Collection[tuple[Hashable, Index]]]) -> Plan | None:
    """None where nested reverse mode is no dearer. Costs are matrix products for each layer.

    Args:
        columns: The derivatives that each is made of: their root, and their directions as they were taken.
    """
    wanted = {derivative for some in columns.values() for derivative in some}
    sweeps = {(root, index[:order]) for root, index in wanted for order in range(len(index))}
    indices = {tuple(sorted(index)) for _, index in wanted}
    lower = {
        part for index in indices for order in range(1, len(index)) for part in combinations(index, order)
    }
    nested = sum(2 ** len(earlier) for _, earlier in sweeps)
    forward, with_sweeps = len(lower | indices), len(lower) + len({root for root, _ in wanted})
    if min(forward, with_sweeps) + _POINTWISE * len(indices) >= nested:
        return None
    sweeps_back, pure = with_sweeps < forward, dict[tuple[int, int], list[int]]()
    for index in sorted(x for x in indices if len(set(x)) == 1 and len(x) > sweeps_back):
        pure.setdefault((index[0].coordinate, len(index)), []).extend(index[0].columns)
    return Plan(
        set(columns), sweeps_back, {key: tuple(x) for key, x in pure.items() if len(x) >= _FEWEST_IN_A_BATCH}
    )
