"""Per-sample gradients by `vmap(grad(f))`, compiled around the transform and inside it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.case import Inputs
from gradgauge.objects import pytree
from gradgauge.objects.pytree import is_inexact
from gradgauge.objects.reach import reach
from gradgauge.probes.base import NoAnswer, ProbeContext, Series
from gradgauge.probes.inventing import shrunk
from gradgauge.steps.call import Call, Tape, cotangent, seeded

_SAMPLES = 3
_CALLS = 3


@dataclass(frozen=True)
class _Plan:
    """How the arguments divide into samples.

    Attributes:
        keywords: The keyword arguments, which the transformed function takes by position, last.
        names: The name of each argument tensor, in the order of `trees.tensors`.
        dims: Their batch dimensions, where the case has them; a sample is then a batch of one.
        factors: Otherwise, a sample is the whole input with its values scaled by these.
        weights: A cotangent for each floating-point result of one sample.
    """

    keywords: list[str]
    names: list[str]
    wanted: list[str]
    dims: dict[str, int]
    factors: dict[str, Tensor]
    weights: list[Tensor]


class _Holder(nn.Module):
    """Lets `functional_call` reach the modules behind any callable."""

    def __init__(self, fn: Callable[..., Any], modules: list[nn.Module]) -> None:
        super().__init__()
        self.held = nn.ModuleList(modules)
        self.call = (fn,)  # in a tuple, so that a module is not registered twice

    def forward(self, inputs: tuple[Any, dict[str, Any]]) -> Any:
        return self.call[0](*inputs[0], **inputs[1])


class _PerSample(nn.Module):
    """Dynamo must be able to trace this forward, so it keeps to plain containers."""

    def __init__(self, fn: Callable[..., Any], plan: _Plan, with_parameters: bool) -> None:
        super().__init__()
        roots = reach(fn).roots if with_parameters else {}
        self.holder = _Holder(fn, list(roots.values()))
        self.plan = plan
        self.labels = {
            f"held.{index}.{name}": f"{root}.{name}".lstrip(".")
            for index, (root, module) in enumerate(roots.items())
            for name, _ in module.named_parameters()
        }

    def forward(self, *given_args: Any) -> dict[str, Tensor]:
        plan = self.plan
        count = len(given_args) - len(plan.keywords)
        args, kwargs = given_args[:count], dict(zip(plan.keywords, given_args[count:], strict=True))
        given = dict(
            zip(plan.names, [tensor.detach() for tensor in pytree.tensors((args, kwargs))], strict=True)
        )
        batch = {
            name: given[name].movedim(dim, 0).unsqueeze(dim % given[name].dim() + 1)
            for name, dim in plan.dims.items()
        }
        batch.update(
            {name: (given[name] * factors).to(given[name].dtype) for name, factors in plan.factors.items()}
        )
        parameters = {name: p.detach() for name, p in self.holder.named_parameters() if p.requires_grad}

        def weighted(variables: dict[str, Tensor], sample: dict[str, Tensor]) -> Tensor:
            tensors = [variables[name] if name in variables else sample[name] for name in plan.names]
            own = {name: variables[name] for name in parameters}
            result = torch.func.functional_call(
                self.holder, own, (pytree.with_tensors((args, kwargs), tensors),)
            )
            results = [tensor for tensor in pytree.tensors(result) if is_inexact(tensor)]
            terms = [
                (tensor * weight).real.sum() for tensor, weight in zip(results, plan.weights, strict=True)
            ]
            return sum(terms[1:], terms[0])

        def gradients(part: dict[str, Tensor]) -> dict[str, Tensor]:
            sample = {**given, **part}
            return torch.func.grad(weighted)(
                {**{name: sample[name] for name in plan.wanted}, **parameters}, sample
            )

        found = torch.vmap(gradients, randomness="different")(batch)
        return {self.labels.get(name, name): gradient for name, gradient in found.items()}


def _record(tape: Tape) -> None:
    for name, gradient in tape.evaluate().items():
        tape.record("per-sample gradient", name, gradient)


def all_series(context: ProbeContext) -> Iterator[Series]:
    prepared = context.prepared
    tensors = prepared.named_tensors(prepared.inputs)
    if not tensors or len(tensors) != len(pytree.tensors(prepared.inputs)):
        raise NoAnswer("vmap needs tensor arguments that are not the model's own")
    dims = prepared.batch_dims()
    factors = {
        name: shrunk(tensor.real.new_ones(_SAMPLES, *tensor.shape), seeded("samples", name))
        for name, tensor in tensors.items()
        if not dims
    }
    floats = [name for name, tensor in tensors.items() if is_inexact(tensor)]
    if floats and not dims:
        factors = {name: factors[name] for name in floats}
    for stack in factors.values():
        stack[0] = 1  # the user's own values, with their ties
    wanted = [
        name
        for name in floats
        if name in prepared.targets or (tensors[name].requires_grad and not prepared.chosen)
    ]
    weights = _weights(
        context, [t.narrow(dims[name], 0, 1) if name in dims else t for name, t in tensors.items()]
    )
    positional = Inputs((*prepared.inputs.args, *prepared.inputs.kwargs.values()))
    calls = [Call("vmap(grad)", _record, positional, has_plain_gradients=False)] * _CALLS

    has_parameters = any(name not in prepared.arguments for name in prepared.targets)
    plan = _Plan(
        list(prepared.inputs.kwargs),
        list(tensors),
        wanted if wanted or has_parameters else floats,
        dims,
        factors,
        weights,
    )
    around = partial(_PerSample, plan=plan, with_parameters=True)
    yield Series(calls, "compiled around it", wrap=around, compile_wrapped=True)
    if floats:
        # A compiled object's parameters cannot be swapped from outside, so only the arguments vary here.
        plan = _Plan(list(prepared.inputs.kwargs), list(tensors), wanted or floats, dims, factors, weights)
        yield Series(calls, "compiled inside it", wrap=partial(_PerSample, plan=plan, with_parameters=False))


def _weights(context: ProbeContext, sample: list[Tensor]) -> list[Tensor]:
    results: list[Tensor] = []
    inputs: Inputs = pytree.with_tensors(context.prepared.inputs, sample)
    seen = context.try_eager(
        Call("one sample", lambda tape: results.extend(pytree.tensors(tape.evaluate())), inputs)
    )
    if seen.error:
        raise NoAnswer("eager cannot run one sample alone") from seen.error
    results = [result for result in results if is_inexact(result)]
    if not results:
        raise NoAnswer("no output is a floating-point tensor")
    return [cotangent(index, "sample", r.shape, r.dtype).to(r.device) for index, r in enumerate(results)]
