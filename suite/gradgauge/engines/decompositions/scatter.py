"""Sums into chosen places: the backward of every gather.

TensorRT's scatter cannot add, and a one-hot matrix product takes quadratic memory and spreads one NaN
over every row. So the indices are sorted, each entry is linked to the one before it in the same row,
and the chains are summed by pointer doubling. Rows never mix, and the order of the sum is fixed.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradgauge.engines.ops import by_op
from gradgauge.engines.symbols import upper_bound

aten = torch.ops.aten

# TensorRT sorts at most 3,840 values at once.
LONGEST_SORT = 2048
# Each step that TensorRT's builder may fuse with the one before doubles its time.
_FUSED_STEPS = 4


def ascending(keys: Tensor, ceiling: int, run: int = LONGEST_SORT) -> Tensor:
    """Sort integers below `ceiling`: runs of a power of two directly, and the rest by bitonic merges."""
    count = len(keys)
    if count <= run:
        return keys.unsqueeze(0).topk(count, 1, largest=False).values[0]
    total = 1 << (count - 1).bit_length()
    keys = torch.cat([keys, keys.new_full((total - count,), ceiling)])
    merged = run
    while True:
        keys = keys.reshape(-1, run).topk(run, 1, largest=False).values
        if merged == total:
            return keys.reshape(-1)[:count]
        gap = merged
        while gap >= run:
            low, high = keys.reshape(-1, 2 * gap).split(gap, dim=1)
            high = high.flip(1) if gap == merged else high
            keys = torch.cat([torch.minimum(low, high), torch.maximum(low, high)], dim=1)
            gap //= 2
        merged *= 2


def _unfused(x: Tensor) -> Tensor:
    """The same values, through a scatter, which ends a fused kernel."""
    return x.scatter(0, x.new_zeros((1,) * x.dim(), dtype=torch.long), x[(slice(1),) * x.dim()])


def row_sums(values: Tensor, rows: Tensor, row_count: int) -> Tensor:
    """For each row number, the sum of the `values` along dimension 0 that `rows` sends there."""
    count = rows.shape[0]
    most = upper_bound(count)
    keys = rows.long() * most + torch.arange(count, device=rows.device)
    ceiling = upper_bound(row_count) * most
    if isinstance(count, int):
        keys = ascending(keys, ceiling)
    else:  # the steps of a sort depend on its length, so that is fixed
        keys = ascending(torch.cat([keys, keys.new_full((most,), ceiling)])[:most], ceiling)[:count]
    row = torch.div(keys, most, rounding_mode="floor")
    entry = keys - row * most
    # Entry number `count` ends every chain: it holds zeros and is linked to itself.
    end, no_row = (
        torch.scalar_tensor(number, dtype=torch.long, device=rows.device).reshape(1)
        for number in (count, row_count)
    )
    follows = row == torch.cat([no_row, row])[:count]
    is_last = row != torch.cat([row, no_row])[1:]
    before = torch.where(follows, torch.cat([end, entry])[:count], end)
    link = end.expand(count + 1).scatter(0, entry, before)
    # TensorRT refuses a scatter with more indices than places.
    last = end.expand(row_count + count).scatter(0, torch.where(is_last, row, no_row), entry)
    sums = torch.cat([values, values.new_zeros((1, *values.shape[1:]))])
    for steps_left in reversed(range((most - 1).bit_length())):
        sums = sums + sums.index_select(0, link)
        link = link.index_select(0, link)
        if not steps_left % _FUSED_STEPS:
            sums, link = _unfused(sums), _unfused(link)
    return sums.index_select(0, last[:row_count])


def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return _masked_put(x, indices, values, accumulate)
    if not accumulate or x.dtype is torch.bool:
        return NotImplemented
    indexed, free = list(given), [dim for dim in range(x.dim()) if dim not in given]
    batch = torch.broadcast_shapes(*(index.shape for index in given.values()))
    if not math.prod(batch):
        return x
    rows: Any = None
    for dim, index in given.items():
        index = index.long()
        index = torch.where(index < 0, index + x.shape[dim], index)
        rows = index if rows is None else rows * x.shape[dim] + index
    # Indexed dimensions that are neighbours keep their place in `values`; scattered ones come first.
    lead = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
    rest = [x.shape[dim] for dim in free]
    values = values.reshape(values.shape[max(values.dim() - len(rest) - len(batch), 0) :])
    values = values.expand((*rest[:lead], *batch, *rest[lead:]))
    values = values.reshape(*rest[:lead], math.prod(batch), *rest[lead:]).movedim(lead, 0)
    sizes = [x.shape[dim] for dim in indexed]
    table = x.permute(indexed + free).reshape(math.prod(sizes), *rest)
    table = table.index_add(0, rows.reshape(-1), values).reshape(*sizes, *rest)
    return table.movedim(list(range(x.dim())), indexed + free)


def _masked_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Any:
    *skipped, mask = indices
    if mask is None or values.numel() != 1 or any(index is not None for index in skipped):
        return NotImplemented
    mask = mask.bool().reshape((*mask.shape, *(1,) * (x.dim() - len(skipped) - mask.dim())))
    value = values.reshape(()).to(x.dtype)
    return torch.where(mask, x + value if accumulate else value, x)


def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    source = source if alpha == 1 else source * alpha
    if not x.dim():
        return x + source.sum().to(x.dtype)
    if not index.numel():
        return x
    if dim == 0 and alpha == 1 and index.dim() == 1:
        return x + row_sums(source, index, x.shape[0])
    # The one form that an engine needs a kernel for.
    return x.movedim(dim, 0).index_add(0, index.reshape(-1), source.movedim(dim, 0)).movedim(0, dim)


def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    if not x.dim() or not index.dim():
        return NotImplemented
    if not index.numel():
        return x
    places = [
        torch.arange(size, device=x.device).reshape(size, *(1,) * (x.dim() - 1 - axis))
        for axis, size in enumerate(index.shape)
    ]
    places[dim] = index
    return aten.index_put(x, places, source[tuple(slice(size) for size in index.shape)], True)


def embedding_backward(grad: Tensor, indices: Tensor, count: int, padding: int, by_frequency: bool) -> Tensor:
    rows = indices.reshape(-1).long()
    sums = aten.index_put(
        grad.new_zeros((count, grad.shape[-1])), [rows], grad.reshape(-1, grad.shape[-1]), True
    )
    if by_frequency:
        uses = aten.index_put(grad.new_zeros((count, 1)), [rows], grad.new_ones((rows.shape[0], 1)), True)
        sums = sums / uses.clamp(min=1)
    if padding < 0:
        return sums
    return torch.where(
        torch.arange(count, device=grad.device).unsqueeze(1) == padding, sums.new_zeros(()), sums
    )


RULES = by_op(
    {
        "index_put.default": index_put,
        "_unsafe_index_put.default": "index_put.default",
        "_index_put_impl.default": lambda x, indices, values, accumulate=False, unsafe=False: aten.index_put(
            x, indices, values, accumulate
        ),
        "index_add.default": index_add,
        "scatter_add.default": scatter_add,
        "embedding_dense_backward.default": embedding_backward,
    }
)
