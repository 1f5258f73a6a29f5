"""The shapes of ops that torch has no fake kernel for. Several are what CUDA runs for ordinary layers."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.joint.ir.program import find_op


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _gru_cell(input_gates: Tensor, hidden_gates: Tensor, hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _like(hidden), hidden.new_empty(hidden.shape[0], hidden.shape[1] * 5)


def _gru_cell_backward(gradient: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    rows, width = gradient.shape
    gates = [gradient.new_empty(rows, width * 3) for _ in range(2)]
    return *gates, _like(gradient), *(gradient.new_empty(width * 3) if has_bias else None for _ in range(2))


_KERNELS: dict[str, Callable[..., Any]] = {
    "_thnn_fused_gru_cell.default": _gru_cell,
    "_thnn_fused_gru_cell_backward.default": _gru_cell_backward,
    "cudnn_grid_sampler.default": lambda x, grid: x.new_empty(*x.shape[:2], *grid.shape[1:3]),
    "cudnn_grid_sampler_backward.default": lambda x, grid, gradient: (_like(x), _like(grid)),
    "_ctc_loss_backward.default": lambda gradient, log_probs, *_: _like(log_probs),
    "_ctc_loss_backward.Tensor": lambda gradient, log_probs, *_: _like(log_probs),
    "fractional_max_pool3d_backward.default": lambda gradient, x, *_: _like(x),
}


@cache
def register() -> torch.library.Library:
    """The cache keeps the library alive, and with it the kernels."""
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in _KERNELS.items():
        if not compat.has_fake_kernel(op := find_op(f"aten.{name}")):
            library.impl(op, kernel, "Meta")
    return library
