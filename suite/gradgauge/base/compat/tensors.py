"""A tensor's memory and views, and pytrees of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradgauge.base.compat.names import private

leaves = private("torch.utils._pytree.tree_leaves")
tree_map = private("torch.utils._pytree.tree_map")
copy_all: Callable[..., Any] = private("torch._foreach_copy_")
negative_view: Callable[[Tensor], Tensor] = private("torch._neg_view")
assert_on_device: Callable[[Tensor], None] = private("torch._assert_async")
is_copy_on_write: Callable[[Tensor], bool] = private("torch._C._is_cow_tensor")

_lazy_clone = private("torch._lazy_clone")
_TensorGuards = private("torch._C._dynamo.guards.TensorGuards")


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def memory_of(tensor: Tensor) -> int:
    """The same for tensors that share memory, fake ones included."""
    return tensor.untyped_storage()._cdata


def make_copy_on_write(tensor: Tensor) -> None:
    """The copy is dropped at once, so the next write clears the mark and moves nothing."""
    _lazy_clone(tensor.detach())


def unchanged_test(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A fast test that these tensors keep their sizes, strides, dtypes, devices and `requires_grad`."""
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
