"""Ops whose higher derivatives some torch gets wrong, written with ops whose derivatives it gets right."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _standardised(x: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    centred = x - x.mean(list(dims), keepdim=True)
    return centred / (centred.square().mean(list(dims), keepdim=True) + eps).sqrt()


def _affine(x: Tensor, weight: Any, bias: Any, trailing: int = 0) -> Tensor:
    place = (..., *[None] * trailing)
    x = x if weight is None else x * weight[place]
    return x if bias is None else x + bias[place]


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Tensor:
    return _affine(_standardised(x, range(-len(shape), 0), eps), weight, bias)


def _group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
    grouped = _standardised(x.reshape(len(x), groups, -1), [2], eps)
    return _affine(grouped.reshape(x.shape), weight, bias, x.dim() - 2)


def _batch_norm(x: Tensor, *_: Any, weight: Any, bias: Any, training: bool, eps: float, **__: Any) -> Any:
    if not training:
        return NotImplemented
    return _affine(_standardised(x, [0, *range(2, x.dim())], eps), weight, bias, x.dim() - 2)


def _instance_norm(x: Tensor, *, weight: Any, bias: Any, use_input_stats: bool, eps: float, **_: Any) -> Any:
    return _group_norm(x, x.shape[1], weight, bias, eps) if use_input_stats else NotImplemented


def _solve(matrix: Tensor, right: Tensor, left: bool = True) -> Any:
    are_vectors = right.shape == matrix.shape[:-1]
    solved = torch.linalg.inv(matrix) @ (right[..., None] if are_vectors else right) if left else None
    return NotImplemented if solved is None else solved[..., 0] if are_vectors else solved


def _det(matrix: Tensor) -> Tensor:
    pivots, _, upper = torch.linalg.lu(matrix)
    return torch.linalg.det(pivots) * upper.diagonal(0, -2, -1).prod(-1)


_PLAIN: dict[Any, Callable[..., Any]] = {
    F.layer_norm: _layer_norm,
    F.group_norm: _group_norm,
    F.batch_norm: _batch_norm,
    F.instance_norm: _instance_norm,
    torch.linalg.solve: _solve,
    **dict.fromkeys((torch.linalg.det, torch.det, Tensor.det), _det),
}


class PlainOps(torch.overrides.TorchFunctionMode):
    """`found` has the names of those that it has met."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[str, None] = {}

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain, kwargs = _PLAIN.get(func), kwargs or {}
        if plain is None or (made := plain(*args, **kwargs)) is NotImplemented:
            return func(*args, **kwargs)
        self.found[plain.__name__.lstrip("_")] = None
        return made
