"""Parts of torch that are traced in another form."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointFunction

from gradgauge.base import compat
from gradgauge.base.objects import pytree
from gradgauge.base.objects.threads import on_this_thread
from gradgauge.joint.ir.lines import refusal
from gradgauge.joint.record.hooks import DeferredHooks
from gradgauge.joint.record.numbers import Number

_RELEASED = "gradgauge_released"  # in the metadata of a traced node whose result eager would not keep


def _batch_norm(x: Tensor, mean: Any, variance: Any, **options: Any) -> Any:
    """A momentum that changes, as in a cumulative average, is applied outside the kernel."""
    momentum = options["momentum"]
    if type(momentum) is not Number:
        return NotImplemented
    if not options["training"] or mean is None:
        return F.batch_norm(x, mean, variance, **{**options, "momentum": 0.0})
    latest = [mean.new_zeros(mean.shape), variance.new_zeros(variance.shape)]
    y = F.batch_norm(x, *latest, **{**options, "momentum": 1.0})
    for running, new in zip((mean, variance), latest, strict=True):
        running.data.lerp_(new, momentum)
    return y


def _leaky_relu(x: Tensor, negative_slope: Any, inplace: bool) -> Any:
    if type(negative_slope) is not Number or inplace:
        return NotImplemented
    return x.where(x > 0, x * negative_slope)  # type: ignore[operator]


def _multilabel_margin_loss(x: Tensor, target: Tensor, **options: Any) -> Any:
    """torch's fake kernel is right only for a batch."""
    if x.dim() == 2:
        return NotImplemented
    return F.multilabel_margin_loss(x.reshape(1, -1), target.reshape(1, -1), **options).reshape(())


def _ctc_loss(log_probs: Tensor, targets: Tensor, *lengths: Any, **options: Any) -> Any:
    """torch reads lengths straight from a tensor's memory, which a fake one does not have."""
    is_batched, reduction = log_probs.dim() == 3, options["reduction"]
    inputs, labels = (torch.as_tensor(some).reshape(-1).long() for some in lengths)
    if not is_batched:
        log_probs, targets = log_probs.unsqueeze(1), targets.reshape(1, -1)
    losses, _ = torch.ops.aten._ctc_loss.Tensor(
        log_probs, targets.to(log_probs.device), inputs, labels, options["blank"], options["zero_infinity"]
    )
    if options["zero_infinity"]:
        losses = losses.where(losses != torch.inf, 0.0)
    if reduction == "mean":
        return (losses / labels.clamp_min(1).to(losses)).mean()
    return losses if reduction == "none" and is_batched else losses.sum()


def _triangle(half: Callable[..., Tensor], row: Any, col: Any, offset: int = 0, **options: Any) -> Any:
    """`triu_indices` and `tril_indices` take no symbolic size, and neighbour lists are made of them."""
    if type(row) is int and type(col) is int:
        return NotImplemented
    mask = half(torch.ones((row, col), dtype=torch.bool, device=options.get("device")), offset)
    return mask.nonzero().T.contiguous().to(options.get("dtype") or torch.long)


def _one_hot(tensor: Tensor, num_classes: Any = -1) -> Any:
    """torch's own takes no symbolic number of classes."""
    if type(num_classes) is int and num_classes != -1:
        return NotImplemented
    count = tensor.max().item() + 1 if type(num_classes) is int else num_classes
    return (tensor.unsqueeze(-1) == torch.arange(count, device=tensor.device)).long()


def _deepcopy(tensor: Tensor, memo: dict[int, Any]) -> Any:
    """torch's own copies the memory, which a fake tensor does not have."""
    if not tensor.is_leaf:
        return NotImplemented
    copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy


def _grouped_mm(
    rows: Tensor, weights: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """torch's fake kernel takes only bfloat16. Here every group's weights meet every row, and one is kept."""
    if rows.dtype == torch.bfloat16 or (rows.dim(), weights.dim()) != (2, 3) or bias is not None or out_dtype:
        return NotImplemented
    places = torch.arange(rows.shape[0], device=rows.device)
    is_member = (places < offs[:, None]) & (places >= F.pad(offs[:-1], (1, 0))[:, None])
    return (rows.where(is_member[..., None], 0) @ weights).where(is_member[..., None], 0).sum(0)


def _det(*args: Tensor, **kwargs: Any) -> Any:
    """A cell's volume. Engines have no LU factorisation, and a triple product fuses."""
    if kwargs or not all(type(size) is int and size == 3 for size in args[0].shape[-2:]):
        return NotImplemented
    first, second, third = args[0].unbind(-2)
    return (first * torch.linalg.cross(second, third)).sum(-1)


def _interpolate(x: Tensor, scale_factor: Any = None, recompute_scale_factor: Any = None, **_: Any) -> Any:
    """Eager drops a factor that leaves an axis at its length or doubles it, and torch's trace does not.

    With `scale_factor=1.2`, an axis of 0, 1, 2, 3 stays so in eager, and is traced as 0, 0, 1, 2.
    """
    factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * (x.dim() - 2)
    for size, factor in zip(x.shape[2:], () if recompute_scale_factor else factors, strict=False):
        if factor is not None and 1 < factor < 3 and factor % 1 and size < math.ceil(1 / (factor % 1)):
            cause = f"it resizes an axis that is too short for a scale_factor of {factor}"
            raise refusal(cause, "Give interpolate a size, or recompute_scale_factor=True")
    return NotImplemented


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.linalg.det, torch.det, Tensor.det), _det),
    Tensor.__deepcopy__: _deepcopy,
    compat.grouped_mm: _grouped_mm,
    F.batch_norm: _batch_norm,
    F.ctc_loss: _ctc_loss,
    F.interpolate: _interpolate,
    F.leaky_relu: _leaky_relu,
    F.multilabel_margin_loss: _multilabel_margin_loss,
    F.one_hot: _one_hot,
    torch.tril_indices: partial(_triangle, torch.tril),
    torch.triu_indices: partial(_triangle, torch.triu),
}
"""Each returns NotImplemented for a call that is traced as it is."""


def _checkpoint(function: Any, keeps_draws: bool, *args: Any) -> Any:
    """A reentrant checkpoint runs `backward()` inside its backward, which has no place in a graph."""
    is_tracked = any(isinstance(x, Tensor) and x.requires_grad for x in args)
    with torch.set_grad_enabled(is_tracked and torch.is_grad_enabled()):
        results = function(*args)
    for result in pytree.tensors(results):
        _release(result.grad_fn)
    return results


def _release(node: Any) -> None:
    if node:
        node.metadata[_RELEASED] = True


def eager_keeps(result: Tensor) -> bool:
    """Whether its own node would keep its memory. If not, `checkpoint(torch.tanh, x).mul_(2)` is allowed."""
    node: Any = result.grad_fn
    return compat.saves_its_result(result) and _RELEASED not in node.metadata


def _enter_hooks(enter: Callable[[Any], None], hooks: saved_tensors_hooks) -> None:
    """A pack hook may keep a copy, or nothing."""

    @wraps(hooks.pack_hook)
    def pack(x: Tensor) -> Any:
        is_result = eager_keeps(x) and compat.node_number(x.grad_fn) == compat.next_autograd_node() - 1
        packed = hooks.pack_hook(x)
        if is_result and compat.memory_of(x) not in map(compat.memory_of, pytree.tensors(packed)):
            _release(x.grad_fn)
        return packed

    enter(saved_tensors_hooks(pack, hooks.unpack_hook))


def patched(hooks: DeferredHooks) -> AbstractContextManager[None]:
    """For the parts that no torch function mode sees."""
    module = torch.nn.modules.module
    stock_hook = vars(module)["BackwardHook"]

    def backward_hook(*args: Any) -> Any:
        hooks.has_module_hooks = True
        return (hooks.module_call if hooks.everything else stock_hook)(*args)

    parts: dict[tuple[Any, str], Callable[..., Any]] = {
        (module, "BackwardHook"): backward_hook,
        (CheckpointFunction, "apply"): _checkpoint,
        (saved_tensors_hooks, "__enter__"): partial(_enter_hooks, saved_tensors_hooks.__enter__),
        (nn.RNNBase, "flatten_parameters"): lambda *_: None,  # only cuDNN gains by it
    }
    return on_this_thread(parts)
