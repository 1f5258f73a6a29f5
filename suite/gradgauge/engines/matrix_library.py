"""Gives each large matrix product on a CPU to the faster of PyTorch's two libraries.

`mm` calls BLAS. oneDNN is twice as fast for some shapes and processors, and half as fast for others.
"""

import time
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.fx import Graph

from gradgauge.base import compat

aten = torch.ops.aten
_FEWEST_PRODUCTS = 2**24  # below this, setting oneDNN up for each new size would cost too much
_ROUNDS = 3
_WORTH_IT = 0.85


def _onednn_mm(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right.T.contiguous(), None, "none", [], "")


# An op of our own, since Inductor takes torch's only with a constant weight.
torch.library.define(_OP := "gradgauge::onednn_mm", "(Tensor left, Tensor right) -> Tensor")
torch.library.impl(_OP, "cpu", _onednn_mm)
torch.library.register_fake(_OP, torch.mm)


def choose_libraries(graph: Graph) -> None:
    """Call it under the graph's fake mode."""
    is_on = hasattr(torch.ops.mkldnn, "_linear_pointwise") and torch.backends.mkldnn.enabled
    if not is_on or torch.are_deterministic_algorithms_enabled():
        return
    for node in graph.find_nodes(op="call_function", target=aten.mm.default):
        left, right = (each.meta["val"] for each in node.args)
        rows, inner, columns = map(compat.example_of, (*left.shape, right.shape[1]))
        is_plain = left.device.type == "cpu" and left.dtype == torch.float32
        if not is_plain or rows * inner * columns < _FEWEST_PRODUCTS:
            continue
        with compat.isolated():
            is_faster = _onednn_is_faster(_looks(left), _looks(right), torch.get_num_threads())
        if is_faster:
            node.target = torch.ops.gradgauge.onednn_mm.default


def _looks(matrix: Tensor) -> tuple[int, int, bool]:
    """Its sizes, and whether it is transposed."""
    rows, columns, step = map(compat.example_of, (*matrix.shape, matrix.stride(1)))
    return rows, columns, step != 1


@cache
def _onednn_is_faster(left: tuple[int, int, bool], right: tuple[int, int, bool], _threads: int) -> bool:
    def example(rows: int, columns: int, is_transposed: bool) -> Tensor:
        matrix = torch.ones(rows, columns, dtype=torch.float32, device="cpu")
        return matrix.T.contiguous().T if is_transposed else matrix

    a, b = example(*left), example(*right)
    ways: list[Callable[[Tensor, Tensor], Tensor]] = [torch.mm, _onednn_mm]
    seconds: tuple[list[float], ...] = ([], [])
    for _ in range(_ROUNDS):
        for way, taken in zip(ways, seconds, strict=True):
            started = time.perf_counter()
            way(a, b)
            taken.append(time.perf_counter() - started)
    return min(seconds[1]) < _WORTH_IT * min(seconds[0])
