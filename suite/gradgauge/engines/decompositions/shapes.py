"""Ops that only make, move or cast values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradgauge.engines.ops import by_op

aten = torch.ops.aten
_TO_THE_END = 2**62


def _filled(value: float) -> dict[str, Any]:
    def fresh(size: Sequence[int], *_: Any, dtype: Any = None, device: Any = None, **__: Any) -> Tensor:
        return torch.full(size, value, dtype=dtype or torch.get_default_dtype(), device=device)

    def like(other: Tensor, **options: Any) -> Tensor:
        return new_full(other, other.shape, value, **options)

    def new(other: Tensor, size: Sequence[int], *_: Any, **options: Any) -> Tensor:
        return new_full(other, size, value, **options)

    return {"fresh": fresh, "like": like, "new": new}


def new_full(
    other: Tensor, size: Any, value: Any, *, dtype: Any = None, device: Any = None, **_: Any
) -> Tensor:
    return torch.full(size, value, dtype=dtype or other.dtype, device=device or other.device)


def full_like(other: Tensor, value: Any, **options: Any) -> Tensor:
    return new_full(other, other.shape, value, **options)


def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.device, target.dtype).expand(target.shape)


def to_copy(x: Tensor, *, dtype: Any = None, device: Any = None, **rest: Any) -> Any:
    if device not in (None, x.device) or (device is None and not rest and dtype not in (None, x.dtype)):
        return NotImplemented
    return x if dtype in (None, x.dtype) else aten._to_copy(x, dtype=dtype)


def expand(x: Tensor, size: Sequence[int], **_: Any) -> Any:
    known = (1,) * (len(size) - x.dim()) + tuple(x.shape)
    wanted = [old if new == -1 else new for old, new in zip(known, size, strict=True)]
    if wanted == list(known):
        return x.reshape(known)
    return (
        NotImplemented if wanted == list(size) and len(size) == x.dim() else x.reshape(known).expand(wanted)
    )


def permute(x: Tensor, order: Sequence[int]) -> Any:
    moved = [dim % x.dim() for dim in order if x.shape[dim] != 1]
    return x.reshape([x.shape[dim] for dim in order]) if moved == sorted(moved) else NotImplemented


def transpose(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    if x.dim() < 2:
        return x
    order = list(range(x.dim()))
    order[first], order[second] = order[second], order[first]
    return x.permute(order)


def sliced(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    if not all(isinstance(number, int | None) for number in (x.shape[dim], start, end, step)):
        return NotImplemented  # a range would fix a symbolic size
    taken = range(x.shape[dim])[start:end:step]
    if len(taken) == x.shape[dim]:
        return x
    bounds = (dim % x.dim(), taken.start, taken.stop, step)
    return NotImplemented if bounds == (dim, start, end, step) else aten.slice.Tensor(x, *bounds)


def split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    parts, start = [], 0
    for size in sizes:
        parts.append(x.narrow(dim, start, size))
        start += size
    return parts


def split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    return [aten.slice.Tensor(x, dim, start, start + size) for start in range(0, x.shape[dim], size)]


def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


def cat(parts: Sequence[Tensor], dim: int = 0) -> Any:
    kept = [part for part in parts if part.numel()]
    if len(kept) == 1:
        return kept[0]
    return NotImplemented if len(kept) == len(parts) else torch.cat(kept, dim)


def stack(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([part.unsqueeze(dim) for part in parts], dim)


def constant_pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Any:
    """Negative padding is a slice. Symbolic padding is a `cat`, since converters take only plain numbers."""
    if not any(pad):
        return x
    if all(amount >= 0 for amount in pad):
        if all(isinstance(amount, int) for amount in pad):
            return NotImplemented
        for dim, amounts in zip(
            reversed(range(x.dim())), zip(pad[::2], pad[1::2], strict=True), strict=False
        ):
            head, tail = (x.new_full((*x.shape[:dim], n, *x.shape[dim + 1 :]), value) for n in amounts)
            x = torch.cat([head, x, tail], dim)
        return x
    x = aten.constant_pad_nd(x, [max(amount, 0) for amount in pad], value)
    for index, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        dim = x.dim() - 1 - index
        x = aten.slice.Tensor(x, dim, max(-before, 0), x.shape[dim] - max(-after, 0))
    return x


def placed(x: Tensor, dim: int, start: int, step: int, size: int) -> Tensor:
    """Zeros of length `size` along `dim`, with `x` at every `step` from `start` as far as it fits."""
    dim %= x.dim()
    if step > 1:
        gapped = aten.constant_pad_nd(x.unsqueeze(dim + 1), [0, 0] * (x.dim() - 1 - dim) + [0, step - 1])
        x = gapped.reshape(*x.shape[:dim], x.shape[dim] * step, *x.shape[dim + 1 :])
    if start >= size or start + x.shape[dim] <= 0:
        return x.new_zeros((*x.shape[:dim], size, *x.shape[dim + 1 :]))
    return aten.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - dim) + [start, size - start - x.shape[dim]])


def _clamped(bound: int | None, size: int, default: int) -> int:
    """As a slice reads it. `range` would fix a symbolic size."""
    if bound is None:
        return default
    if isinstance(bound, int) and bound > _TO_THE_END:
        return size
    return max(bound + size, 0) if bound < 0 else min(bound, size)


def slice_scatter(
    x: Tensor, source: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    size = x.shape[dim]
    start, end = _clamped(start, size, 0), _clamped(end, size, size)
    source = source.to(x.dtype)
    if start >= end:
        return x
    if step == 1:
        return torch.cat([x.narrow(dim, 0, start), source, x.narrow(dim, end, size - end)], dim)
    ones = torch.ones((source.shape[dim],) + (1,) * (x.dim() - 1 - dim % x.dim()), device=x.device)
    chosen = placed(ones, 0, start, step, size) > 0
    return torch.where(chosen, placed(source, dim, start, step, size), x)


def select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    index += x.shape[dim] if index < 0 else 0
    return slice_scatter(x, source.unsqueeze(dim), dim, index, index + 1)


def slice_backward(grad: Tensor, sizes: Sequence[int], dim: int, start: int, end: int, step: int) -> Tensor:
    if not grad.numel():
        return grad.new_zeros(sizes)
    return placed(grad, dim, max(sizes[dim] + start, 0) if start < 0 else start, step, sizes[dim])


def select_backward(grad: Tensor, sizes: Sequence[int], dim: int, index: int) -> Tensor:
    return placed(grad.unsqueeze(dim), dim, index + sizes[dim] if index < 0 else index, 1, sizes[dim])


def one_index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """Indexing along one dimension, as the plain gather that engines run fastest."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype not in (torch.int32, torch.int64):
        return NotImplemented
    dim, index = given[0]
    flat = index.reshape(-1)
    picked = x.index_select(dim, torch.where(flat < 0, flat + x.shape[dim], flat))
    return picked.reshape((*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]))


def embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    """TensorRT's converter takes only int32 indices."""
    return weight.index_select(0, indices.reshape(-1)).reshape(*indices.shape, weight.shape[1])


def scatter_value(x: Tensor, dim: int, index: Tensor, value: float) -> Tensor:
    """TensorRT's converter makes the value a float64."""
    return x.scatter(dim, index, x.new_full(index.shape, value))


def reduced_scalar(x: Tensor, *_: Any, **__: Any) -> Any:
    """TensorRT cannot reduce a tensor that has no dimensions."""
    return NotImplemented if x.dim() else x


def truth_of_scalar(x: Tensor, *_: Any, **__: Any) -> Any:
    return NotImplemented if x.dim() or x.dtype is not torch.bool else x


def mv(matrix: Tensor, vector: Tensor) -> Tensor:
    """ONNX Runtime's optimiser drops the transpose of a matrix that multiplies a vector."""
    return matrix.mm(vector.unsqueeze(1)).squeeze(1)


def diagonal_backward(grad: Tensor, sizes: Sequence[int], offset: int, first: int, second: int) -> Tensor:
    rows, columns = sizes[first], sizes[second]
    start = offset if offset >= 0 else -offset * columns
    square = placed(grad, -1, start, columns + 1, rows * columns).unflatten(-1, (rows, columns))
    return square.movedim((-2, -1), (first, second))


_REDUCTIONS = (
    *(f"{op}.default" for op in ("sum", "mean", "prod", "max", "min", "amax", "amin")),
    "sum.dim_IntList",
    "mean.dim",
)
_QUANTIFIERS = [f"{op}.{way}" for op in ("all", "any") for way in ("default", "dim", "dims")]
_ZEROS, _ONES = _filled(0), _filled(1)

PLAINER = by_op(
    {
        # Whatever an empty tensor holds is as good as any other value.
        **dict.fromkeys(("zeros.default", "empty.memory_format", "empty_strided.default"), _ZEROS["fresh"]),
        "empty_permuted.default": _ZEROS["fresh"],
        **dict.fromkeys(("zeros_like.default", "empty_like.default", "zero.default"), _ZEROS["like"]),
        **dict.fromkeys(
            ("new_zeros.default", "new_empty.default", "new_empty_strided.default"), _ZEROS["new"]
        ),
        "_efficientzerotensor.default": _ZEROS["fresh"],
        "ones.default": _ONES["fresh"],
        "ones_like.default": _ONES["like"],
        "new_ones.default": _ONES["new"],
        "new_full.default": new_full,
        "full_like.default": full_like,
        "fill.Scalar": full_like,
        "copy.default": copy,
        "_to_copy.default": to_copy,
        "expand.default": expand,
        "t.default": transpose,
        "transpose.int": transpose,
        "slice.Tensor": sliced,
        "split.Tensor": split,
        "split_with_sizes.default": split_with_sizes,
        "unbind.int": unbind,
        "cat.default": cat,
        "stack.default": stack,
        "constant_pad_nd.default": constant_pad,
        "slice_scatter.default": slice_scatter,
        "select_scatter.default": select_scatter,
        "permute.default": permute,
        "embedding.default": embedding,
        "scatter.value": scatter_value,
        **dict.fromkeys(_REDUCTIONS, reduced_scalar),
        **dict.fromkeys(_QUANTIFIERS, truth_of_scalar),
        "mv.default": mv,
        "addmv.default": lambda x, matrix, vector, **scales: torch.addmm(
            x.unsqueeze(-1), matrix, vector.unsqueeze(1), **scales
        ).squeeze(1),
        "index.Tensor": one_index,
        "_unsafe_index.Tensor": "index.Tensor",
    }
)
RULES = by_op(
    {
        "diagonal_backward.default": diagonal_backward,
        "slice_backward.default": slice_backward,
        "select_backward.default": select_backward,
    }
)
