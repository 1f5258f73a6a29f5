"""Tracers take and return only tensors. This adapts any callable to that, as their users do by hand."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from gradgauge.base.objects import pytree
from gradgauge.base.objects.generators import same_draws
from gradgauge.base.objects.reach import reach
from gradgauge.errors import Unfit

_PLACEHOLDERS = [torch.empty((0,) * rank) for rank in range(9)]  # by rank, which a TensorDict needs
_LAYOUT_FILE = "layout.pickle"


def constants_of(arguments: Any) -> list[Any]:
    leaves = pytree.named_leaves(arguments, "")
    return [(name, leaf if isinstance(leaf, int | float | str) else None) for name, leaf in leaves]


@dataclass
class Layout:
    """What a trace leaves out: the arguments that are no tensors, and the containers of the result."""

    constants: list[Any]
    result: Any = None

    def restored(self, traced: Callable[..., Sequence[Tensor]]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if constants_of((args, kwargs)) != self.constants:
                raise Unfit("a trace holds only for the Python values that it was made with")
            return pytree.with_tensors(self.result, traced(*pytree.tensors((args, kwargs))))

        return call

    def save(self, folder: Path) -> None:
        (folder / _LAYOUT_FILE).write_bytes(cloudpickle.dumps(self))

    @staticmethod
    def load(folder: Path) -> "Layout":
        return cloudpickle.loads((folder / _LAYOUT_FILE).read_bytes())


def flattened(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[nn.Module, tuple[Tensor, ...], Layout]:
    """A module from tensors to tensors, its example inputs, and the layout that tracing it fills in."""
    arguments = (args, dict(kwargs))
    layout = Layout(constants_of(arguments))

    class Flat(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.roots = nn.ModuleList(reach(fn, {"arguments": arguments}).roots.values())

        def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
            positional, keywords = pytree.with_tensors(arguments, tensors)
            result = fn(*positional, **keywords)
            layout.result = pytree.map_tensors(lambda tensor: _PLACEHOLDERS[min(tensor.dim(), 8)], result)
            return tuple(pytree.tensors(result))

    return Flat(), tuple(pytree.tensors(arguments)), layout


def traced_on_copies(
    module: nn.Module, state: Mapping[str, Tensor], inputs: Sequence[Tensor], **options: Any
) -> tuple[fx.GraphModule, list[bool]]:
    """`make_fx` of a function of `state` and then `inputs`, and which of its results required grad."""
    tracked: list[bool] = []

    def flat(*tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(state, tensors, strict=False))
        results = torch.func.functional_call(module, given, tensors[len(state) :])
        tracked.extend(result.requires_grad for result in results)
        return results

    # Tracing runs the model, which must change no buffer and use up no random number.
    copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in (*state.values(), *inputs)]
    with same_draws(copies), torch.autograd.set_multithreading_enabled(False):
        # As its users must, it takes each branch on the data as this call does.
        return make_fx(flat, _error_on_data_dependent_ops=False, **options)(*copies), tracked
