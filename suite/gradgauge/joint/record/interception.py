"""Calls to PyTorch that never reach the dispatcher, or reach it too late to be recorded."""

import re
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from gradgauge.base import compat
from gradgauge.joint.ir.lines import (
    SourceLine,
    Stopped,
    current_line,
    higher_order,
    in_an_optimiser,
    is_machinery,
    refusal,
)
from gradgauge.joint.ir.sizes import leaves
from gradgauge.joint.record.hooks import DeferredHooks
from gradgauge.joint.record.keys import formatted
from gradgauge.joint.record.numbers import call_with_numbers, numbers_in, scaled_first
from gradgauge.joint.record.rng import is_generator_state
from gradgauge.joint.record.substitutes import SUBSTITUTES

_BACKWARD = (Tensor.backward, torch.autograd.backward)
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_GRAD: Any = Tensor.grad
_GRAD_FN: Any = Tensor.grad_fn
_DATA: Any = Tensor.data
_HISTORY = ("is_leaf", "grad_fn", "_base", "__deepcopy__")
# The graph takes a dense, resolved copy of an input, and these would tell that from the caller's tensor.
_SHOW_A_COPY = ("storage_offset", "stride", "resolve_conj", "resolve_neg")
_PYTHON_MAY_RAISE = re.compile("div|mod|remainder|pow|exp|log|sqrt|sin|cos")
_DIVIDES = re.compile("_*i?(true|floor)?_?(div|divide|mod|remainder)_*")
_UNGUARDED = (
    *("_base", "_is_view", "storage", "untyped_storage", "is_shared", "is_pinned"),
    *("_version", "is_inference", "is_conj", "is_neg", "retains_grad", "output_nr"),
)


class UsesGrads(BaseException):
    """The function reads or writes `.grad`, so the call must be walked again with the gradients."""


def _asked_of_a_node(*_: Any) -> NoReturn:
    raise Stopped(refusal("it looks into an input's grad_fn, which no guard holds", "Ask outside"))


class _NodeType(type):
    __name__ = property(_asked_of_a_node)
    __repr__ = _asked_of_a_node


class _InputNode(metaclass=_NodeType):
    """A guard holds whether an input has a `grad_fn`, but not which."""

    __getattribute__ = __repr__ = _asked_of_a_node


def _is_function(value: Any) -> bool:
    """Not the class that a custom Function passes to its higher-order op under `torch.func`."""
    return callable(value) and not isinstance(value, type)


class GradTracker(TorchFunctionMode):
    """Notices uses of `.grad`, and takes the hooks that are to run outside the graph.

    `raised` has each function that raised, with its line and its error, which the code may have caught.
    """

    def __init__(self, inputs: Collection[Tensor], grads_walked: bool, defers_hooks: bool) -> None:
        super().__init__()
        self.inputs = set(map(id, inputs))
        self.hooks = DeferredHooks(defers_hooks)
        self.raised: list[tuple[Any, SourceLine | None, Exception]] = []
        self._grads_walked = grads_walked
        self._caller = ""
        self._nodes: dict[Any, _InputNode] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._caller = caller = sys._getframe(1).f_code.co_filename
        try:
            made = self._tracked(func, args, kwargs)
        except Exception as error:
            self.raised.append((func, current_line(), error))
            raise
        is_history = made is not None and getattr(func, "__self__", None) is _GRAD_FN
        if is_history and id(args[0]) in self.inputs and not is_machinery(caller):
            return self._nodes.setdefault(made, _InputNode())
        return made

    def _tracked(self, func: Any, args: Any, kwargs: Any) -> Any:
        touches_grad = getattr(func, "__self__", None) is _GRAD and id(args[0]) in self.inputs
        if not self._grads_walked and (touches_grad or func in _BACKWARD):
            raise UsesGrads
        if kwargs and kwargs.get("generator") is not None:  # before it draws, since eager is yet to
            raise Stopped(
                refusal("it draws from a generator of its own", "Draw outside and pass the numbers in")
            )
        # `torch.cond` would fail first: without Dynamo, it misses the weights that a branch closes over.
        if isinstance(func, compat.HigherOrderOperator) and any(map(_is_function, args)):
            raise Stopped(higher_order(func))
        if func is Tensor.retain_grad and args[0].requires_grad:
            return self.hooks.retained.append(args[0])
        if func is Tensor.register_hook and args[0].requires_grad:
            if self.hooks.everything or id(args[0]) in self.inputs:
                return self.hooks.add(*args)
            return self.hooks.trace(*args)
        if func in _RECURRENT:  # they are traced as plain ops, and cuDNN rounds and draws in its own way
            with compat.native_rnn_kernels():
                return self.call(func, args, kwargs or {})
        return self.call(func, args, kwargs or {})

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


PASSING_ON = [x.__code__ for x in (GradTracker.__torch_function__, GradTracker._tracked, GradTracker.call)]
"""The code that stands between a call of one of torch's functions and that function."""


class Interceptor(GradTracker):
    """Keeps `.item()` of a float in the graph, as a float64 scalar that promotes like a Python number.

    That is what lets an optimiser's step count change without a new trace.

    Attributes:
        numbers: The tensors that stand for Python numbers, by id.
        gave_a_number: Whether code other than an optimiser's got one.
        failures: For each line of such code at which Python's arithmetic may fail, whether it does.
        differentiating: The outputs of the call of `autograd.grad` that is running.
        asked_gradients: The outputs and the inputs of each call that names what to differentiate in.
        asked_for_history: The inputs, by id, of which the code has asked how they were computed.
        asked_about_autograd: Whether it has asked that of any tensor, or whether one requires grad.
        asked_for_free_strides: Whether it has asked for strides that have a dimension of size 1 among them.
        is_rewriting: Whether a gradient that is taken now is a rewrite's, and not the function's.
    """

    def __init__(self, inputs: Collection[Tensor], grads_walked: bool, defers_hooks: bool) -> None:
        super().__init__(inputs, grads_walked, defers_hooks)
        self._memories = {vars(x)["binding"].memory for x in inputs if "binding" in vars(x)}
        self.numbers: dict[int, Tensor] = {}
        self.gave_a_number = False
        self.failures: list[tuple[Tensor, SourceLine | None]] = []
        self.differentiating: list[Tensor] | None = None
        self.asked_gradients: list[tuple[list[Any], list[Any]]] = []
        self.asked_for_history: set[int] = set()
        self.asked_about_autograd = False
        self.asked_for_free_strides = False
        self.is_rewriting = False

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        asked = func.__self__.__name__ if name == "__get__" else name
        self.asked_about_autograd |= asked in (*_HISTORY, "requires_grad")
        if asked in _HISTORY:
            self.asked_for_history.add(id(args[0]))
        if name in _SHOW_A_COPY and (binding := getattr(args[0], "binding", None)):
            # The trace has a dense input's strides, but only the order of another's.
            binding.memory.addressed |= name != "stride" or binding.memory.has_gaps
        if name == "stride" and 1 in map(compat.example_of, args[0].shape):
            self.asked_for_free_strides = True
        if asked in _UNGUARDED and self._is_of_an_input(args[0]):
            raise Stopped(refusal(f"it asks for {asked} of an input, which no guard holds", "Ask outside"))
        if name == "__set__" and func.__self__ is _DATA:
            raise Stopped(refusal("it assigns to a tensor's .data", "Use copy_ under torch.no_grad()"))
        if func is Tensor.register_post_accumulate_grad_hook:
            raise Stopped(refusal(f"{name} outlasts the call", "Do it outside the compiled function"))
        if func is Tensor.__format__ and (text := formatted(*args)) is not None:
            return text
        if func in _BACKWARD and kwargs.get("inputs") is not None:
            self.asked_gradients.append((leaves(args[0]), leaves(kwargs["inputs"])))
        if func is torch.autograd.grad:
            self.differentiating = leaves(args[0])
            self.asked_gradients.append((self.differentiating, leaves(args[1])))
            try:
                return func(*args, **kwargs)
            finally:
                self.differentiating = None
        if func is Tensor.item and args[0].is_floating_point():
            self.gave_a_number |= not in_an_optimiser()
            return self._number(args[0].detach().reshape(()).to(torch.float64, copy=True))
        if func in SUBSTITUTES and (made := SUBSTITUTES[func](*args, **kwargs)) is not NotImplemented:
            return made
        tensors = [leaf for leaf in leaves([args, kwargs]) if isinstance(leaf, Tensor)]
        others = [tensor for tensor in tensors if id(tensor) not in self.numbers]
        if not is_machinery(self._caller) and any(map(is_generator_state, tensors)):
            raise Stopped(refusal("it computes with the random generator's state", "Do that outside"))
        call = self._among_numbers if tensors and not others else self._with_tensors
        if numbers_in((args, kwargs)):
            return call_with_numbers(func, args, kwargs, call)
        return call(func, args, kwargs)

    def _is_of_an_input(self, tensor: Tensor) -> bool:
        """`weight.detach()` has the weight's version. torch's own code asks that of views, and is traced."""
        if id(tensor) in self.inputs:
            return True
        binding = getattr(tensor, "binding", None)
        return bool(binding and binding.memory in self._memories) and not is_machinery(self._caller)

    def _with_tensors(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = [leaf for leaf in leaves([args, kwargs]) if isinstance(leaf, Tensor)]
        others = [tensor for tensor in tensors if id(tensor) not in self.numbers]
        if len(others) < len(tensors):
            dtype = torch.result_type(others[0], 1.0)
            args = [self._cast(arg, dtype) for arg in args]
            kwargs = {key: self._cast(arg, dtype) for key, arg in kwargs.items()}
        args, kwargs = scaled_first(getattr(func, "__name__", ""), args, kwargs)
        return func(*args, **kwargs)

    def _number(self, tensor: Tensor) -> Tensor:
        self.numbers[id(tensor)] = tensor
        return tensor

    def _cast(self, arg: Any, dtype: torch.dtype) -> Any:
        return arg.to(dtype) if id(arg) in self.numbers else arg

    def _among_numbers(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        operands = [x for x in args if isinstance(x, Tensor)]
        if not name.startswith("__") and not hasattr(Tensor, name):
            return func(*(self._cast(arg, torch.get_default_dtype()) for arg in args), **kwargs)
        if (name.endswith("_") and not name.endswith("__")) or name in (
            "__ipow__",
            "__ifloordiv__",
            "__imod__",
        ):
            args = (args[0].clone(), *args[1:])  # `total += x` must leave the old number as it was
        made = func(*args, **kwargs)
        if not isinstance(made, Tensor) or made.dim():
            return made
        is_by_a_constant = _DIVIDES.fullmatch(name) and type(args[1]) in (int, float) and args[1]
        if _PYTHON_MAY_RAISE.search(name) and not (is_by_a_constant or in_an_optimiser()):
            # A tensor gives NaN or infinity for `1 / 0.0`, `math.log(0.0)` and `(-1.0) ** 0.5`.
            were_finite = torch.stack(operands).isfinite().all()
            self.failures.append((were_finite & ~made.isfinite(), current_line()))
        # A tensor would give True for `(a > 0) + (b > 0)`.
        return bool(made) if made.dtype == torch.bool else self._number(made)


@contextmanager
def optimisers_unbatched() -> Iterator[None]:
    """Optimisers step one tensor at a time: their batched kernels take no step count from a graph."""
    changed: list[tuple[dict[str, Any], str]] = []
    thread = threading.get_ident()

    def before(optimiser: Optimizer, *_: Any) -> None:
        if threading.get_ident() != thread:
            return
        ways = [
            (group, way) for group in optimiser.param_groups for way in ("foreach", "fused") if group.get(way)
        ]
        changed.extend(ways)
        for group, way in ways:
            group[way] = False

    def after(*_: Any) -> None:
        while changed and threading.get_ident() == thread:
            group, way = changed.pop()
            group[way] = True

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield
