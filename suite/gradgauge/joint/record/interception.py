"""Calls to PyTorch that never reach the dispatcher, or reach it too late to be recorded."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from gradgauge.joint.ir.lines import refusal
from gradgauge.joint.ir.sizes import leaves

_BACKWARD = (Tensor.backward, torch.autograd.backward)
_GRAD: Any = Tensor.grad
_DATA: Any = Tensor.data
_SCALED = {"alpha": ("add", "sub"), "value": ("addcdiv", "addcmul")}


class UsesGrads(BaseException):
    """The function reads or writes `.grad`, so the call must be walked again with the gradients."""


class GradSpy(TorchFunctionMode):
    def __init__(self, inputs: Collection[Tensor], grads_walked: bool) -> None:
        super().__init__()
        self.inputs = set(map(id, inputs))
        self._grads_walked = grads_walked

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        touches_grad = getattr(func, "__self__", None) is _GRAD and id(args[0]) in self.inputs
        if not self._grads_walked and (touches_grad or func in _BACKWARD):
            raise UsesGrads
        return self.call(func, args, kwargs or {})

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


class Interceptor(GradSpy):
    """Keeps `.item()` of a float in the graph, as a float64 scalar that promotes like a Python number.

    That is what lets an optimiser's step count change without a new trace.

    Attributes:
        numbers: The tensors that stand for Python numbers, by id.
    """

    def __init__(self, inputs: Collection[Tensor], grads_walked: bool) -> None:
        super().__init__(inputs, grads_walked)
        self.numbers: dict[int, Tensor] = {}

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__set__" and func.__self__ is _DATA:
            raise refusal("it assigns to a tensor's .data", "Use copy_ under torch.no_grad()")
        if func is Tensor.retain_grad or (func is Tensor.register_hook and id(args[0]) in self.inputs):
            raise refusal(
                f"{name} has an effect that outlasts the call", "Do it outside the compiled function"
            )
        if func is Tensor.item and args[0].is_floating_point():
            return self._number(args[0].detach().reshape(()).to(torch.float64, copy=True))
        if self.numbers:
            tensors = [leaf for leaf in leaves([args, kwargs]) if isinstance(leaf, Tensor)]
            others = [tensor for tensor in tensors if id(tensor) not in self.numbers]
            if tensors and not others:
                return self._among_numbers(func, name, args, kwargs)
            if len(others) < len(tensors):
                dtype = torch.result_type(others[0], 1.0)
                args = [self._cast(arg, dtype) for arg in args]
                kwargs = {key: self._cast(arg, dtype) for key, arg in kwargs.items()}
        for key, ops in _SCALED.items():
            if isinstance(kwargs.get(key), Tensor) and name.rstrip("_") in ops and len(args) > 1:
                return func(args[0], args[1] * kwargs.pop(key), *args[2:], **kwargs)
        return func(*args, **kwargs)

    def _number(self, tensor: Tensor) -> Tensor:
        self.numbers[id(tensor)] = tensor
        return tensor

    def _cast(self, arg: Any, dtype: torch.dtype) -> Any:
        return arg.to(dtype) if id(arg) in self.numbers else arg

    def _among_numbers(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if not name.startswith("__") and not hasattr(Tensor, name):
            return func(*(self._cast(arg, torch.get_default_dtype()) for arg in args), **kwargs)
        if (name.endswith("_") and not name.endswith("__")) or name in (
            "__ipow__",
            "__ifloordiv__",
            "__imod__",
        ):
            args = (args[0].clone(), *args[1:])  # `total += x` must leave the old number as it was
        made = func(*args, **kwargs)
        return self._number(made) if isinstance(made, Tensor) and not made.dim() else made


@contextmanager
def optimisers_unbatched() -> Iterator[None]:
    """Optimisers step one tensor at a time: their batched kernels take no step count from a graph."""
    changed: list[tuple[dict[str, Any], str]] = []

    def before(optimiser: Optimizer, *_: Any) -> None:
        ways = [
            (group, way) for group in optimiser.param_groups for way in ("foreach", "fused") if group.get(way)
        ]
        changed.extend(ways)
        for group, way in ways:
            group[way] = False

    def after(*_: Any) -> None:
        while changed:
            group, way = changed.pop()
            group[way] = True

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield
