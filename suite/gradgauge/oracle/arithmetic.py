"""Eager under other arithmetic: in float64, and with coarser rounding.

Both work below autograd, op by op, so casts, constants and backward formulas inside the case follow.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from gradgauge.base import compat
from gradgauge.base.compat import TorchDispatchMode
from gradgauge.base.objects import pytree
from gradgauge.base.objects.pytree import is_inexact
from gradgauge.base.util.devices import generator_state, rounds_to_tf32
from gradgauge.case.cloning import is_ordinary
from gradgauge.engines.alignment import aligning_bias
from gradgauge.steps.standalone import seeded

aten = torch.ops.aten

# The integer type of the same width, and how many mantissa bits the coarser rounding gives up.
_GRIDS = {
    torch.float64: (torch.int64, 8),
    torch.float32: (torch.int32, 4),
    torch.float16: (torch.int16, 1),
    torch.bfloat16: (torch.int16, 1),
}
_TF32 = (torch.int32, 14)
# Batch norm writes these without saying so in its schema.
_UNDECLARED_WRITES = ("running_mean", "running_var")
_SUMS = (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
_ADDITIONS = (aten.add.Tensor, aten.add_.Tensor, aten.sub.Tensor, aten.sub_.Tensor)
_NORMS = (
    aten.native_batch_norm.default,
    aten.cudnn_batch_norm.default,
    aten.native_group_norm.default,
    aten.native_layer_norm.default,
)
_VECTOR_LANES = 8
_CHUNK = 1 << 17


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(widened(tensor.dtype))


def _with_operands(change: Callable[[Any], Any], op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an op on changed operands. What it writes or returns a view of must stay itself."""

    def changed(declared: Any, value: Any) -> Any:
        if declared.alias_info is not None or declared.name in _UNDECLARED_WRITES:
            return value
        return [change(entry) for entry in value] if isinstance(value, list) else change(value)

    declarations = compat.schema(op).arguments
    by_name = {declared.name: declared for declared in declarations}
    return aligning_bias(op)(
        *(changed(declared, value) for declared, value in zip(declarations, args, strict=False)),
        **{name: changed(by_name[name], value) for name, value in kwargs.items()},
    )


def _noting_draws(op: Any, kwargs: Any, run: Callable[[], Any]) -> tuple[Any, bool]:
    """An op's result, and whether it drew random numbers. Attention may, but does not without dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return run(), False
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    before = generator_state(device)
    result = run()
    return result, (kwargs or {}).get("generator") is not None or generator_state(device) != before


class SameArithmetic(TorchDispatchMode):
    """Changes nothing. But some backward formulas take another path under any mode, as when traced."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


class Float64(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def change(value: Any) -> Any:
            if isinstance(value, Tensor):
                return widen(value)
            return widened(value) if isinstance(value, torch.dtype) else value

        result, drew = _noting_draws(op, kwargs, lambda: _with_operands(change, op, args, kwargs or {}))
        if drew:
            raise NotImplementedError("a generator draws other numbers in float64")
        is_factory = isinstance(result, Tensor) and not any(isinstance(value, Tensor) for value in args)
        return widen(result) if is_factory else result


class CoarseRounding(TorchDispatchMode):
    """Rounds each operand up or down, at random, to a slightly shorter mantissa.

    The direction depends only on the value and the seed, and a rounded value stays as it is. So ties,
    zeros and small integers survive, and `x == x.max()` in a backward formula still finds its element.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = seeded("rounding", seed)
        self._multiplier = int(torch.randint(2**62, (), generator=self._generator, device="cpu"))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        coarsen = partial(self.coarsen, in_tf32=rounds_to_tf32(compat.schema(op).name))
        result = _with_operands(coarsen, op, args, kwargs or {})
        if op in _SUMS and is_ordinary(args[0]) and args[0].is_floating_point() and args[0].numel() > 1:
            dims = args[1] if len(args) > 1 and args[1] else range(args[0].dim())
            error = _running_sum_error(args[0], list(dims)).reshape(result.shape)
            if op.overloadpacket is aten.mean:
                error *= result.numel() / args[0].numel()
            signs = torch.randint(2, result.shape, generator=self._generator, device="cpu") * 2 - 1
            result += (error * signs.to(result.device)).nan_to_num(0, 0, 0).to(result.dtype)
        return result

    def coarsen(self, value: Any, in_tf32: bool = False) -> Any:
        if not (isinstance(value, Tensor) and is_ordinary(value) and is_inexact(value) and value.numel()):
            return value
        if value._is_zerotensor() or value.dtype.to_real() not in _GRIDS:
            return value
        rounded = value.clone()
        flat = rounded.as_strided((rounded.numel(),), (1,))
        flat = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
        is_tf32 = in_tf32 and flat.is_cuda and flat.dtype == torch.float32
        integers, dropped = _TF32 if is_tf32 else _GRIDS[flat.dtype]
        width, low_bits = torch.iinfo(integers).bits, (1 << dropped) - 1
        multiplier = self._multiplier % (1 << (width - 1)) | 1
        largest = torch.finfo(flat.dtype).max
        for chunk in flat.split(_CHUNK):
            bits = chunk.view(integers)
            threshold = (bits >> dropped).mul_(multiplier).bitwise_right_shift_(width - dropped)
            threshold.bitwise_and_(low_bits)
            lowest, highest = chunk.aminmax()
            if not (lowest > -largest / 2 and highest < largest / 2):
                threshold *= chunk.abs() < largest / 2  # a mask of finfo.min must not round to infinity
            bits.add_(threshold).bitwise_and_(~low_bits)
        return rounded


class InexactCancellation(TorchDispatchMode):
    """Leaves a rounding error where two terms cancel exactly, which they do under any `CoarseRounding` too.

    A backend that reaches the same two terms in different ways is left with such an error.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = aligning_bias(op)(*args, **(kwargs or {}))
        if op in _ADDITIONS:
            _leave_error(result, args[1])
        elif op in _NORMS:  # equal values cancel with their mean, and are then divided by the root of `eps`
            _leave_error(result[0], args[0] / math.sqrt(args[-1] or 1))
        return result


def _leave_error(result: Any, term: Any) -> None:
    are_plain = all(isinstance(x, Tensor) and is_ordinary(x) and is_inexact(x) for x in (result, term))
    if are_plain and not result._is_zerotensor():
        result.add_(term.abs().nan_to_num(0, 0, 0) * 2 * torch.finfo(result.dtype).eps * (result == 0))


def _running_sum_error(terms: Tensor, dims: list[int]) -> Tensor:
    """What a plain running sum may lose. Eager sums pairwise, but a compiler need not."""
    accumulator = torch.promote_types(terms.dtype, torch.float32)
    rows = terms.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
    partial_sums = rows.cumsum(-1, dtype=accumulator)
    size = torch.linalg.vector_norm(partial_sums, dim=-1, dtype=torch.float64)
    return size * torch.finfo(accumulator).eps / _VECTOR_LANES


class Lineage(TorchDispatchMode):
    """Learns which tensors depend on a random draw, and whether anything was differentiated."""

    def __init__(self) -> None:
        super().__init__()
        self.differentiated = False
        self._outer_pass = compat.backward_pass()  # a watched step is judged at the end of its backward
        self._random: set[StorageWeakRef] = set()
        self._python_saw_a_draw = False

    def is_random(self, value: Any) -> bool:
        if self._python_saw_a_draw or not isinstance(value, Tensor):
            return self._python_saw_a_draw
        return (
            StorageWeakRef(value.untyped_storage()) in self._random if value.layout == torch.strided else True
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        in_backward = compat.backward_pass() != self._outer_pass
        self.differentiated |= in_backward or compat.in_forward_mode()
        result, drew = _noting_draws(op, kwargs, lambda: op(*args, **(kwargs or {})))
        if drew or any(map(self.is_random, pytree.tensors((args, kwargs)))):
            declared = zip(compat.schema(op).arguments, args, strict=False)
            written = [value for argument, value in declared if argument.name in _UNDECLARED_WRITES]
            for tensor in pytree.tensors((result, written)):
                if tensor.layout == torch.strided:
                    self._random.add(StorageWeakRef(tensor.untyped_storage()))
            self._python_saw_a_draw |= bool(self._random) and op is aten._local_scalar_dense.default
        return result
