"""Ops, their kernels and decompositions, and the modes that intercept them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradgauge.base.compat.names import private

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    OpOverload = private("torch._ops.OpOverload")
    TorchDispatchMode = private("torch.utils._python_dispatch.TorchDispatchMode")

HigherOrderOperator = private("torch._ops.HigherOrderOperator")
OPERATORS = (OpOverload, private("torch._ops.OpOverloadPacket"))
enable_python_dispatcher = private("torch._dispatch.python.enable_python_dispatcher")
autocast_active: Callable[[], bool] = private("torch._C._is_any_autocast_enabled")
function_modes: Callable[[], int] = private("torch._C._len_torch_function_stack")
no_autocast = private("torch._C._DisableAutocast")
no_function_modes = private("torch._C.DisableTorchFunction")
below_autograd = private("torch._C._AutoDispatchBelowADInplaceOrView")
parse_schema = private("torch._C.parse_schema")
grouped_mm = private("torch._grouped_mm")
_core_decompositions = private("torch._decomp.core_aten_decompositions")
_decomposition_table = private("torch._decomp.decomposition_table")

_COMPOSITE = private("torch._C.DispatchKey.CompositeImplicitAutograd")
_CPU, _KeySet = private("torch._C.DispatchKey.CPU"), private("torch._C.DispatchKeySet")
_has_kernel_for = private("torch._C._dispatch_has_kernel_for_dispatch_key")
_has_kernel = private("torch._C._dispatch_has_kernel")
_python_kernels = private("torch.library._impls")
_cudnn_enabled = private("torch._C._get_cudnn_enabled")
_mkldnn_enabled = private("torch._C._get_mkldnn_enabled")
_enable_cudnn = private("torch._C._set_cudnn_enabled")
_enable_mkldnn = private("torch._C._set_mkldnn_enabled")


def schema(op: Any) -> Any:
    return op._schema


@cache
def is_composite(op: OpOverload) -> bool:
    """Whether autograd would have replaced this op by others."""
    name = op.name()
    return _has_kernel(name) and _has_kernel_for(name, _COMPOSITE) and not _has_kernel_for(name, "CPU")


@cache
def runs_cpp_above_autograd(op: OpOverload) -> bool:
    """Whether tracing an op runs its C++ code: a composite kernel, or an autograd Function."""
    name = op.name()
    keys = (
        ("CompositeImplicitAutograd", "Autograd", "AutogradCPU", "AutogradCUDA") if _has_kernel(name) else ()
    )
    return any(
        _has_kernel_for(name, key) and f"{name.replace('::', '/')}/{key}" not in _python_kernels
        for key in keys
    )


def has_fake_kernel(op: OpOverload) -> bool:
    return _has_kernel_for(op.name(), "Meta")


@contextmanager
def eager_composites() -> Iterator[None]:
    """Under the Python dispatcher, idle dropout copies its input. Eager's returns the input itself."""
    op = torch.ops.aten.dropout.default
    kernels = dict(op.py_kernels)

    def dropout(kernel: Callable[..., Tensor], x: Tensor, p: float, train: bool) -> Tensor:
        return kernel(x, p, train) if train and p else x

    op.py_kernels.update({key: partial(dropout, kernel) for key, kernel in kernels.items()})
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels.update(kernels)
        op._dispatch_cache.clear()


@contextmanager
def native_rnn_kernels() -> Iterator[None]:
    """Without cuDNN, and without oneDNN where gradients are on: its fake kernel has no backward."""
    before = _cudnn_enabled(), _mkldnn_enabled()
    _enable_cudnn(False)
    _enable_mkldnn(before[1] and not torch.is_grad_enabled())
    try:
        yield
    finally:
        _enable_cudnn(before[0])
        _enable_mkldnn(before[1])


@cache
def _core() -> dict[Any, Callable[..., Any]]:
    return dict(_core_decompositions().items())


def torch_decompositions(op: OpOverload) -> list[Callable[..., Any]]:
    """Every way that torch itself knows to write `op` as other ops, the plainest first."""
    composite = op.decompose if op._can_decompose() else None
    found = (_core().get(op), _decomposition_table.get(op), composite)
    return list(dict.fromkeys(rule for rule in found if rule is not None))


def run_cpu_kernel(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Past every mode, so that a mode which is entered again sees the ops that this one calls."""
    return op.redispatch(_KeySet(_CPU), *args, **kwargs)
