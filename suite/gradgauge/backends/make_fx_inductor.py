"""The field's recipe for a model with `autograd.grad` inside: `make_fx`, and then `torch.compile`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from gradgauge.backends.base import Compiled
from gradgauge.backends.dynamo import TorchCompile
from gradgauge.backends.flat import Layout, constants_of, flattened, traced_on_copies
from gradgauge.backends.recipe import Recipe, keywords
from gradgauge.base import compat
from gradgauge.base.objects import pytree

_decompositions = compat.private("torch._decomp.get_decompositions")

_AS_SOURCE = """\
from torch.fx.experimental.proxy_tensor import make_fx
def recipe(model, args):
    table = torch._decomp.get_decompositions([torch.ops.aten.silu_backward])
    table[torch.ops.aten.bernoulli_.float] = lambda x, p=0.5, **_: x.copy_(torch.rand_like(x) < p)
    graph = make_fx(lambda *tensors: model(*tensors), table, _error_on_data_dependent_ops=False)(*args)
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
    graph.recompile()
    return torch.compile(graph, dynamic=False{})"""


def _drawn_mask(target: Tensor, share: float = 0.5, **_: Any) -> Tensor:
    """The CPU's dropout fills an empty tensor in place, and Inductor then gives NaN for BERT."""
    return target.copy_(torch.rand_like(target) < share)


def _differentiable(
    module: nn.Module, state: Mapping[str, Tensor], inputs: Sequence[Tensor]
) -> fx.GraphModule:
    table = _decompositions([torch.ops.aten.silu_backward])  # which has no derivative of its own
    table[torch.ops.aten.bernoulli_.float] = _drawn_mask
    traced, tracked = traced_on_copies(module, state, inputs, decomposition_table=table)
    # Autograd's saved results are traced as detached, which would cut the second derivative.
    graph, detach = traced.graph, torch.ops.aten.detach.default
    for node in graph.find_nodes(op="call_function", target=detach):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
    (output,) = graph.find_nodes(op="output")
    with graph.inserting_before(output):
        pairs = zip(output.args[0], tracked, strict=True)
        output.args = (tuple(y if flag else graph.call_function(detach, (y,)) for y, flag in pairs),)
    traced.recompile()
    return traced


def _run(graph: fx.GraphModule, *tensors: Tensor) -> Any:
    return graph(*tensors)


def _kind_of_call(module: nn.Module, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    return (
        torch.is_grad_enabled(),
        *(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")),
        *((x.shape, x.stride(), x.dtype, x.requires_grad) for x in tensors),
        *(each.training for each in module.modules()),
    )


class MakeFxInductor(TorchCompile):
    """A trace has no guards. The recipe gets its best: a trace with fixed sizes for each kind of call."""

    traces_with_dynamo = False

    def __init__(self, mode: str | None = None, options: Mapping[str, Any] | None = None) -> None:
        super().__init__("inductor", dynamic=False, mode=mode, options=options)

    def compile(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Compiled:
        counted = self._counted(_run)
        run, holder = counted.fn, flattened(fn, args, kwargs)[0]
        traces: dict[tuple[Any, ...], tuple[fx.GraphModule, Layout]] = {}

        def call(*args: Any, **kwargs: Any) -> Any:
            state: dict[str, Tensor] = dict((*holder.named_parameters(), *holder.named_buffers()))
            tensors = [*state.values(), *pytree.tensors((args, kwargs))]
            if (kind := (*constants_of((args, kwargs)), *_kind_of_call(holder, tensors))) not in traces:
                module, inputs, layout = flattened(fn, args, kwargs)
                traces[kind] = _differentiable(module, state, inputs), layout
            graph, layout = traces[kind]
            return pytree.with_tensors(layout.result, run(graph, *tensors))

        counted.fn = call
        return counted

    def recipe(self) -> Recipe:
        given = {"mode": self._mode, "options": self._options}
        source = _AS_SOURCE.format(keywords(**{key: value for key, value in given.items() if value}))
        return Recipe("the trace, or the code for it", "recipe(model, args)", (source,), traces=True)
