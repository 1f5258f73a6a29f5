"""`torch.func` transforms, and the older vmap behind `is_grads_batched`."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from gradgauge.base.compat.autograd import in_forward_mode
from gradgauge.base.compat.names import private

transforms_active: Callable[[], bool] = private("torch._C._are_functorch_transforms_active")
is_legacy_batched: Callable[[Tensor], bool] = private("torch._C._functorch.is_legacy_batchedtensor")
restore_vmap = private("torch._functorch.vmap.restore_vmap")

_cleared_interpreter_stack = private("torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack")
_is_wrapped = private("torch._C._functorch.is_functorch_wrapped_tensor")
_unwrapped = private("torch._C._functorch.get_unwrapped")
_is_batched = private("torch._C._functorch.is_batchedtensor")
_batch_dim = private("torch._C._functorch.maybe_get_bdim")
_interpreter_stack = private("torch._C._functorch.get_interpreter_stack")
_JVP = private("torch._C._functorch.TransformType.Jvp")
_VMAP = private("torch._C._functorch.TransformType.Vmap")
_batched = private("torch._C._functorch._add_batch_dim")
_enter_legacy_vmap = private("torch._C._vmapmode_increment_nesting")
_leave_legacy_vmap = private("torch._C._vmapmode_decrement_nesting")
_remove_batch_dim = private("torch._remove_batch_dim")
_add_batch_dim = private("torch._add_batch_dim")


def layers(tensor: Tensor) -> list[Tensor]:
    """A tensor, and what each of its `torch.func` wrappers holds."""
    if _is_wrapped(tensor):
        return [tensor, *layers(_unwrapped(tensor))]
    return [tensor]


def one_sample(tensor: Tensor) -> Tensor:
    """A plain tensor of the same shape: under vmap, the first of the batch. Call it when `isolated`."""
    *wrappers, sample = layers(tensor)
    for wrapper in reversed(wrappers):
        if _is_batched(wrapper):
            sample = sample.select(_batch_dim(wrapper), 0)
    return sample


def in_one_vmap() -> bool:
    return [layer.key() for layer in _interpreter_stack() or ()] == [_VMAP]


def whole_batch(tensor: Tensor) -> Tensor | None:
    """What a tensor of the one vmap holds, with the batch in front. None for any other tensor."""
    if not (in_one_vmap() and _is_batched(tensor)):
        return None
    with _cleared_interpreter_stack():
        return _unwrapped(tensor).movedim(_batch_dim(tensor), 0)


def each_row(batch: Tensor) -> Tensor:
    """The inverse of `whole_batch`."""
    return _batched(batch, 0, _interpreter_stack()[-1].level())


def hessian_being_shaped() -> tuple[Callable[..., Any], tuple[Any, ...], int] | None:
    """The function, its arguments and `argnums`, while `jacfwd(jacrev(f))` unflattens its result."""
    frame, forward = inspect.currentframe(), torch.func.jacfwd(abs).__code__
    while frame and frame.f_code is not forward:
        frame = frame.f_back
    own = frame.f_locals if frame else {}
    if "jac_outs" not in own or getattr(own["func"], "__code__", 0) is not torch.func.jacrev(abs).__code__:
        return None
    inner = inspect.getclosurevars(own["func"]).nonlocals
    is_plain = type(own["argnums"]) is int and own["argnums"] == inner["argnums"] and not inner["has_aux"]
    return (inner["func"], own["args"], own["argnums"]) if is_plain and len(own["jac_outs"]) == 1 else None


def is_transformed(tensor: Tensor) -> bool:
    """Whether `vmap`, `grad` or forward-mode autograd is at work on it."""
    return _is_wrapped(tensor) or in_forward_mode()


def may_have_tangent(tensor: Tensor) -> bool:
    if not in_forward_mode() or not (tensor.is_floating_point() or tensor.is_complex()):
        return False
    return len(layers(tensor)) > 1 or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def forward_mode_depth() -> int:
    """How many forward-mode derivatives are being taken, one inside another."""
    stack = _interpreter_stack() or ()
    return sum(layer.key() == _JVP for layer in stack) or int(in_forward_mode())


def legacy_vmaps() -> int:
    """How many of the vmaps behind `vectorize=True` the caller is inside of."""
    _enter_legacy_vmap()
    return _leave_legacy_vmap()


def under_legacy_vmap(fn: Callable[..., Any], tensors: Sequence[Any]) -> Any:
    """`fn` of tensors that `is_grads_batched` has batched, run through `torch.vmap`. Some may be None."""
    level = _leave_legacy_vmap() + 1
    try:
        dims = tuple(0 if x is not None and is_legacy_batched(x) else None for x in tensors)
        plain = [
            x if d is None else _remove_batch_dim(x, level, 1, 0) for x, d in zip(tensors, dims, strict=True)
        ]
        absent: list[bool] = []

        def present(*some: Any) -> list[Tensor]:
            made = fn(some)
            absent.extend(y is None for y in made)
            return [y for y in made if y is not None]

        batched = iter(torch.vmap(present, dims)(*plain))
        return [None if gone else _add_batch_dim(next(batched), 0, level) for gone in absent]
    finally:
        _enter_legacy_vmap()


@contextmanager
def outside_transforms() -> Iterator[None]:
    with _cleared_interpreter_stack(), ExitStack() as stack:
        for _ in range(legacy_vmaps()):
            _leave_legacy_vmap()
            stack.callback(_enter_legacy_vmap)
        yield
