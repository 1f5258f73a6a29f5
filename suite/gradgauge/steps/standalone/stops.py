"""Gradients that a function stops or replaces on purpose."""

import contextlib
import functools
import os
import traceback
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradgauge.steps.standalone import has_gradients


class FrozenStops(torch.overrides.TorchFunctionMode):
    """Makes a function's slope equal to the gradient that it means to have.

    The first forward records each value behind a `detach` or `no_grad`. Later forwards get that value again,
    so moving the inputs moves only what autograd follows. Hooks on gradients are left out.

    Attributes:
        found: Each such op, with its line.
        is_claim: This forward's own gradient is the one in doubt, so its ops must be the real ones.
        is_first_order: An op was met whose gradient has no derivative to doubt.
    """

    READS = ("detach", "data", "item", "tolist", "__float__", "tensor", "normal")
    WITH_OWN_STOPS = ("gumbel_softmax", "embedding", "embedding_bag")

    def __init__(self, modules: Any) -> None:
        super().__init__()
        self.modules, self.is_inside, self.place = list(modules), False, 0
        self.is_claim = self.is_first_order = False
        self.values: list[Tensor] = []
        self.found: dict[str, None] = {}

    def note(self, name: str) -> None:
        home = os.path.dirname(torch.__file__)
        frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(home)]
        own = ("apply", "<genexpr>", *vars(FrozenStops))
        frame = [frame for frame in frames if frame.name not in own][-1]
        self.found[f"{name} at {os.path.basename(frame.filename)}:{frame.lineno}"] = None

    def frozen(self, value: Any, name: str) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self.frozen(part, name) for part in value)
        if not (isinstance(value, torch.Tensor) and value.requires_grad):
            return value
        if self.place == len(self.values):
            self.values.append(value.detach().clone())
            self.note(name)
        self.place += 1
        return self.values[self.place - 1].clone()

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_property = name in ("__get__", "__set__")
        name = func.__self__.__name__ if name == "__get__" else name
        # Forward mode is off in a Function's forward, which shows one whose `apply` has passed us by.
        if self.is_inside or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
            pass
        elif name == "register_hook":
            self.note("a hook")
            args = (args[0], lambda gradient: None)
        elif name in self.READS:
            args = self.frozen(args, name)
        elif not (torch.is_grad_enabled() or is_property):
            written = int(name.startswith(("__set", "__i")) or (name[-1:] == "_" and name[-2:] != "__"))
            args = (*args[:written], *self.frozen(args[written:], "no_grad"))
            if written and isinstance(args[0], torch.Tensor) and args[0].requires_grad:
                return self.unrecorded_write(functools.partial(func, *args, **kwargs), args[0])
        elif "fake_quant" in name:  # torch's own straight-through ops
            return self.applied(functools.partial(func, **kwargs), func, args)
        elif kwargs.get("scale_grad_by_freq") and name in self.WITH_OWN_STOPS:
            self.is_first_order, (indices, weight), held = (
                True,
                args[:2],
                self.frozen(args[1], "scale_grad_by_freq"),
            )
            if not self.is_claim:
                counts = indices.flatten().bincount(minlength=len(weight)).clamp(min=1)
                args = (indices, held + (weight - held) / counts[:, None], *args[2:])
                kwargs = {**kwargs, "scale_grad_by_freq": False}
        elif name in self.WITH_OWN_STOPS and isinstance(func, types.FunctionType):
            # A mode sees such a function whole. Without its check for modes, its own ops come here.
            unchecked = {key: lambda *args: False for key in func.__globals__ if "has_torch_function" in key}
            inner = types.FunctionType(
                func.__code__, {**func.__globals__, **unchecked}, name, func.__defaults__
            )
            with self:
                return inner(*args, **kwargs)
        return func(*args, **kwargs)

    def unrecorded_write(self, write: Any, target: Tensor) -> Any:
        """Autograd passes a gradient straight through it, as if it added a constant."""
        before = target.clone()
        result = write()
        change = self.frozen((target - before).detach().requires_grad_(), "no_grad")
        target.copy_(torch.where(change.isfinite(), before + change, target))
        return result

    def applied(self, plain: Any, kind: Any, args: Any) -> Any:
        """A Function that is flat, or is the identity, exists only to replace a gradient."""
        was_inside, self.is_inside = self.is_inside, True
        try:
            x = next((each for each in args if isinstance(each, torch.Tensor) and each.requires_grad), None)
            before = None if x is None else x.detach().clone()
            y = plain(*args)
            is_plain = isinstance(y, torch.Tensor) and y is not x and has_gradients(y) and y.requires_grad
            if was_inside or x is None or before is None or not is_plain:
                return y

            def moved(step: Tensor) -> Tensor:
                with torch.no_grad(), torch.random.fork_rng([x.device] if x.is_cuda else []):
                    return plain(*[before + step if each is x else each for each in args])

            near = torch.finfo(x.dtype).eps ** 0.5 * (before.abs() + 1)
            above, below, is_alike = moved(near), moved(-near), y.shape == x.shape and y.dtype == x.dtype
            is_flat = above.shape == below.shape == y.shape and not ((above != y) & (below != y)).any()
            # A ReLU or a clamp is the identity here too, but not far away.
            far = (way * 100 * (before.abs() + 1) for way in (0, 1, -1))
            if not (is_flat or (is_alike and all(torch.equal(moved(d), before + d) for d in far))):
                return y
            offset = self.frozen(y - x if is_alike else y, kind.__name__)
            return x + offset if is_alike else offset
        finally:
            self.is_inside = was_inside

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
            plain = functools.partial(super(base, kind).apply, **kwargs)  # type: ignore[misc]
            if kind.__module__ != "torch.utils.checkpoint":
                return self.applied(plain, kind, args)
            if kind.__name__ != "CheckpointFunction":  # up to torch 2.11, one that only saves the inputs
                return plain(*args)
            # A reentrant checkpoint means the function inside it, whose stops count as any others do.
            self.is_first_order, was_inside = True, self.is_inside
            if not self.is_claim:
                return args[0](*args[2:])
            with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
                args[0](*args[2:])  # moves past its frozen values
            self.is_inside = True
            try:
                return plain(*args)
            finally:
                self.is_inside = was_inside

        # One class down, so that `f = Function.apply`, bound at import, comes here too.
        base: Any = torch.autograd.Function.__mro__[1]
        base.apply = classmethod(apply)
        own = vars(torch.autograd.Function)["apply"]
        if not isinstance(own, classmethod):  # from torch 2.14 it is the C method, which skips that class
            delattr(torch.autograd.Function, "apply")
        hooks = [
            (held, dict(held)) for m in self.modules for held in (m._backward_hooks, m._backward_pre_hooks)
        ]
        for held in [held for held, _ in hooks if held]:
            self.found["a module's backward hook"] = None
            held.clear()
        self.place = 0
        try:
            with self:
                yield
        finally:
            del base.apply
            torch.autograd.Function.apply = own  # type: ignore[method-assign]
            for held, before in hooks:
                held.update(before)
