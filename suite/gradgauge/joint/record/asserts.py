"""What eager's kernels demand of their data. A graph would drop such a check with the op, or in fusing it."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gradgauge.base.objects.pytree import is_inexact
from gradgauge.engines.ops import aten_ops, by_op
from gradgauge.joint.ir.joint_graph import JointGraph, Value
from gradgauge.joint.ir.lines import SourceLine


class Recording(AbstractContextManager[Any], Protocol):
    """The recorder, which records the ops that run while it is entered."""

    joint_graph: JointGraph
    found: Any

    def value(self, tensor: Tensor) -> Value: ...

    def holding(self, value: Value) -> Tensor: ...


class Range(NamedTuple):
    """Each element is at least `start` and below `stop`, unless it is `ignored`."""

    tensor: Tensor
    start: Any
    stop: Any
    ignored: int | None = None

    def holds(self) -> Tensor:
        x = self.tensor
        inside = (x >= self.start).logical_and(x <= self.stop if x.is_floating_point() else x < self.stop)
        return inside if self.ignored is None else inside.logical_or(x == self.ignored)


def _size(x: Tensor, dim: int) -> Any:
    return x.shape[dim] if x.dim() else 1


def _indices(x: Tensor, indices: list[Tensor | None], *_: Any) -> Iterator[Range]:
    dim = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            yield Range(index, -x.shape[dim], x.shape[dim])
        dim += index.dim() if index is not None and is_mask else 1


def _targets(x: Tensor, target: Tensor, _: Any, __: int, ignored: int) -> list[Range]:
    return [Range(target.long(), 0, x.shape[min(1, x.dim() - 1)], ignored)]


def _probabilities(*given: Any) -> list[Range]:
    return [Range(x, 0, 1) for x in given if isinstance(x, Tensor)]


def _repeats(repeats: Tensor, *, output_size: Any) -> list[Range]:
    return [Range(repeats, 0, output_size + 1), Range(repeats.sum(), output_size, output_size + 1)]


_ALONG = "index_select index_add index_copy index_reduce gather scatter scatter_add scatter_reduce"
_RULES: dict[str, Callable[..., Any]] = {
    _ALONG: lambda x, dim, index, *_, **__: [Range(index, 0, _size(x, dim))],
    "index_fill": lambda x, dim, index, _: [Range(index, -_size(x, dim), _size(x, dim))],
    "index index_put _index_put_impl": _indices,
    "take put": lambda x, index, *_: [Range(index, -x.numel(), x.numel())],
    "embedding": lambda table, index, *_: [Range(index, 0, table.shape[0])],
    "max_unpool2d max_unpool3d": lambda _, index, size, *__: [Range(index, 0, math.prod(size))],
    "nll_loss_forward nll_loss2d_forward": _targets,
    "multi_margin_loss": lambda x, target, *_: [Range(target, 0, _size(x, -1))],
    "multilabel_margin_loss_forward": lambda x, target, _: [Range(target, -1, _size(x, -1))],
    "binary_cross_entropy": lambda x, target, *_: _probabilities(x, target),
    "bernoulli": lambda *args, **_: _probabilities(args[-1]),
    "repeat_interleave": _repeats,
}
_RANGES = by_op({name: rule for names, rule in _RULES.items() for name in names.split()})
"""Each takes the op's arguments. A float's range includes its `stop`."""

_DIVISIONS = aten_ops("div", "floor_divide", "remainder", "fmod")
_SAME_ELEMENTS = [f"aten.{name}.default" for name in ("view", "expand", "unsqueeze", "permute")]

_CHECKING = """_linalg_eigh _linalg_svd linalg_eig linalg_lstsq linalg_pinv linalg_lu_solve linalg_ldl_solve
    cholesky cholesky_inverse lu_unpack histc histogram _histogramdd_bin_edges _ctc_loss _embedding_bag
    _embedding_bag_forward_only embedding_renorm segment_reduce masked_scatter searchsorted"""
_CHECKING_KERNELS = aten_ops(*_CHECKING.split())


def checks_its_data(op: Any) -> bool:
    """Such an op stays in the graph even if its result is not used. A custom op may check anything."""
    return op.overloadpacket in _CHECKING_KERNELS or op.namespace not in ("aten", "prims")


def asserted(
    recorder: Recording, op: Any, args: Any, kwargs: dict[str, Any], result: Tensor, line: SourceLine | None
) -> Any:
    """Record eager's checks of the op's data, and give the arguments for the graph's op."""
    rule, divides = _RANGES.get(op.overloadpacket), op.overloadpacket in _DIVISIONS
    holding = []
    if rule:
        with recorder:
            ranges = list(rule(*args, **kwargs))
        ranges = [found for wanted in ranges if (found := _narrowed(recorder, wanted))]
        with recorder:
            holding = [wanted.holds().all() for wanted in ranges]
    elif divides and result.is_cpu and not is_inexact(result) and isinstance(args[1], Tensor):
        with recorder:
            holding = [(args[1] != 0).all()]
            args = args[0], args[1].masked_fill(args[1] == 0, 1)  # in C++, a zero kills the process
    recorder.found.asserts += [(recorder.value(x).number, line) for x in holding]
    return args


def _narrowed(recorder: Recording, wanted: Range) -> Range | None:
    """An index is checked before it is expanded, and not at all if it and its range are constants."""
    graph, value = recorder.joint_graph, recorder.value(wanted.tensor)
    while value.step and value.step.op in _SAME_ELEMENTS:
        value = graph.values[value.step.reads[0]]
    sources = (n for n in graph.ancestry([value.number]) if not graph.values[n].step)
    if type(wanted.stop) is int and all(isinstance(recorder.found.constants.get(n), Tensor) for n in sources):
        program, _ = graph.cut([value.number])
        if not (program.symbols or program.draws):
            return None
    return wanted._replace(tensor=recorder.holding(value))
