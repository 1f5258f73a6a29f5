"""Backward hooks that are not traced, but put on the real autograd graph after each call.

That is for hooks with effects of their own, such as Opacus's, and for whatever outlasts the call.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.utils.hooks import RemovableHandle

from gradgauge.base import compat
from gradgauge.joint.ir.lines import refusal

MovedHook = tuple[tuple[Any, int], Any]
"""An edge of the autograd graph, and a hook that was traced there before it was deferred."""

_HOOKED_TWICE = "it hooks a view both before and after a write, or a tensor before and after an op such as t_"


def unless_undefined(hook: Any, gradient: Tensor | None) -> Any:
    """A compiled graph may pass an undefined gradient through a tensor that eager would not have visited."""
    return None if gradient is None else hook(gradient)


class _Copies(torch.autograd.Function):
    """New tensors that share one autograd node."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradients


@dataclass
class ModuleCall:
    """Stands in for torch's `BackwardHook`. It keeps the inputs and outputs that require grad."""

    module: nn.Module
    inputs: tuple[Tensor | None, ...] = ()
    outputs: tuple[Tensor | None, ...] = ()

    def setup_input_hook(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        args, self.inputs = _copied(args)
        return args

    def setup_output_hook(self, result: Any) -> Any:
        results, self.outputs = _copied(result if isinstance(result, tuple) else (result,))
        return results if isinstance(result, tuple) else results[0]


def _copied(values: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Tensor | None, ...]]:
    on = torch.is_grad_enabled()
    places = [n for n, x in enumerate(values) if on and isinstance(x, Tensor) and x.requires_grad]
    copies = dict(zip(places, _Copies.apply(*(values[n] for n in places)) if places else (), strict=True))
    new = tuple(copies.get(n, x) for n, x in enumerate(values))
    return new if type(values) is tuple else type(values)(*new), tuple(map(copies.get, range(len(values))))


@dataclass
class _Hooked:
    """`marker` is a copy from when the first hook came. It gets the hooks if the tensor is written later."""

    tensor: Tensor
    edge: GradientEdge
    marker: Tensor
    eager_hooks: object  # the table to which eager would add this edge's hooks
    hooks: OrderedDict[int, Any] = field(default_factory=OrderedDict)

    def target(self) -> Tensor:
        return self.tensor if compat.gradient_edge(self.tensor).node is self.edge.node else self.marker

    def add(self, hook: Any) -> RemovableHandle:
        handle = RemovableHandle(self.hooks)
        self.hooks[handle.id] = hook
        return handle


class DeferredHooks:
    """`everything` says whether all backward hooks are deferred, or only those that must be."""

    def __init__(self, everything: bool) -> None:
        self.everything = everything
        self.has_module_hooks = False
        self.module_calls: list[ModuleCall] = []
        self.retained: list[Tensor] = []
        self.traced: list[Tensor] = []
        self.moved: list[MovedHook] = []
        self._hooked: dict[tuple[Any, int], _Hooked] = {}
        self._in_graph: list[tuple[_Hooked, RemovableHandle, Any]] = []

    @property
    def any(self) -> bool:
        return bool(self.has_module_hooks or self.retained or self.traced or self._hooked)

    def module_call(self, module: nn.Module, *_: Any) -> ModuleCall:
        self.module_calls.append(ModuleCall(module))
        return self.module_calls[-1]

    def trace(self, tensor: Tensor, hook: Any) -> RemovableHandle:
        handle = Tensor.register_hook(tensor, partial(unless_undefined, hook))
        self.traced.append(tensor)
        if len(compat.layers(tensor)) == 1:  # under `torch.func`, a hook has no real graph to move to
            self._in_graph.append((self._held(tensor), handle, hook))
        return handle

    def move_off(self, results: Sequence[Tensor], are_chained: bool) -> None:
        """Defer the hooks on these after all, since a gradient that is taken in one passes its hooks.

        The backward of chained results may run in parts, and a hook needs the sum. Then all hooks move.
        So do those on views of a result's base, which eager drops if the caller writes to that base.
        """
        places, bases = set(map(id, results)), {id(compat.view_base(y)) for y in results} - {id(None)}
        for held, handle, hook in self._in_graph:
            tensor = held.tensor
            is_shown = held.target() is tensor and (
                id(tensor) in places or id(compat.view_base(tensor)) in bases
            )
            if (are_chained or is_shown) and handle.id in (handle.hooks_dict_ref() or ()):
                handle.remove()
                held.add(hook)
                self.moved.append(((held.edge.node, held.edge.output_nr), hook))

    def add(self, tensor: Tensor, hook: Any) -> RemovableHandle:
        return self._held(tensor).add(hook)

    def _held(self, tensor: Tensor) -> _Hooked:
        edge = compat.gradient_edge(tensor)
        if (key := (edge.node, edge.output_nr)) not in self._hooked:
            with Tensor.register_hook(tensor, lambda _: None) as handle:
                eager_hooks = handle.hooks_dict_ref()
            for earlier in (x for x in self._hooked.values() if x.tensor is tensor):
                # Eager may lose a view's second hook, by whether anything has read `grad_fn` since.
                # After `t_`, it adds the second hook to those of the old node.
                if compat.view_base(tensor) is not None or earlier.eager_hooks is eager_hooks:
                    raise refusal(_HOOKED_TWICE, "Hook a clone")
            with torch.enable_grad():
                self._hooked[key] = _Hooked(tensor, edge, tensor.clone(), eager_hooks)
        return self._hooked[key]

    def in_graph(self) -> list[Tensor]:
        """The tensors whose hooks are part of the graph."""
        moved = {id(held.tensor) for held, _, _ in self._in_graph if held.hooks}
        return [tensor for tensor in self.traced if id(tensor) not in moved]

    def tensor_hooks(self) -> list[tuple[Tensor, Any]]:
        """Each tensor with a hook for it. None stands for `retain_grad`."""
        hooks = [(held.target(), hook) for held in self._hooked.values() for hook in held.hooks.values()]
        return [*hooks, *((tensor, None) for tensor in self.retained)]

    def may_miss_a_write(self, tensor: Tensor, tracked: bool) -> bool:
        """Whether a hook of this written input would be on another node than eager's, were it a view."""
        if not tracked:
            return any(hooked is tensor for hooked, _ in self.tensor_hooks())
        return any(held.tensor is tensor and held.target() is not tensor for held in self._hooked.values())

    def edges(self) -> dict[int, GradientEdge]:
        """For each marker, by id, where the gradient arrives that its hooks must see."""
        return {id(held.marker): held.edge for held in self._hooked.values()}
