"""The transform `vmap(grad(f))`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.case.prepared import PreparedCase
from gradgauge.objects import pytree
from gradgauge.objects.pytree import is_inexact
from gradgauge.objects.reach import reach
from gradgauge.steps.call import Transform
from gradgauge.steps.spelling import Input, Spelling, dictionary, indented
from gradgauge.steps.standalone import cotangent, seeded

_SAMPLES = 3


@dataclass(frozen=True)
class PerSample(Transform):
    """Per-sample gradients for the arguments in `wrt` and, when compiled around it, for the parameters.

    A compiled object's parameters cannot be swapped from outside. `results` gives the shape and dtype of
    each floating-point result of one sample.
    """

    results: tuple[tuple[tuple[int, ...], str], ...]

    def wrap(self, fn: Callable[..., Any], prepared: PreparedCase) -> Callable[..., Any]:
        return _PerSample(fn, prepared, self)

    def source(self, spelling: Spelling) -> Iterator[str]:
        wanted = [each for each in spelling.inputs if each.label in self.wrt]
        others = "".join(f", {each.name}" for each in spelling.inputs if each not in wanted)
        swaps = self.around and spelling.holds_state
        total = [*(f"{each.name} = wrt[{each.label!r}]" for each in wanted), *spelling.derived]
        if swaps:
            yield from ("holder = Holder(model, holders(model))", "")
            total.append("found = {name: wrt[label] for name, label in holder.labels.items()}")
        result = (
            f"torch.func.functional_call(holder, found, {spelling.pair})"
            if swaps
            else f"model({spelling.arguments})"
        )
        yield from (f"def total(wrt{others}):", *indented([*total, f"return weighted_sum({result})"]), "")
        wrt = dictionary([(each.label, each.name) for each in wanted], *["**holder.detached()"] * swaps)
        yield from (
            f"def gradients({spelling.names}):",
            f"    return torch.func.grad(total)({wrt}{others})",
            "",
        )
        batches = [_batch(each, spelling.inputs) for each in spelling.inputs]
        dims, stacks = tuple(dim for _, dim in batches), ", ".join(stack for stack, _ in batches)
        yield f"def run({spelling.names}):"
        yield from (
            f'    return torch.vmap(gradients, {dims}, randomness="different")({stacks})',
            "",
            "return run",
        )


def _batch(each: Input, inputs: Sequence[Input]) -> tuple[str, int | None]:
    """An input as a stack of samples, and the dimension to map over."""
    if each.batch_dim is not None:
        return (
            f"{each.name}.movedim({each.batch_dim}, 0).unsqueeze({each.batch_dim % each.data.dim() + 1})",
            0,
        )
    if all(other.batch_dim is None for other in inputs):
        if is_inexact(each.data):
            return f"torch.stack([{each.name}, {each.name} * 0.875])", 0
        if not any(is_inexact(each.data) for each in inputs):
            return f"torch.stack([{each.name}, {each.name}])", 0
    return each.name, None


def _factors(name: str, tensor: Tensor) -> Tensor:
    factors = 1 - torch.rand(_SAMPLES, *tensor.shape, generator=seeded("samples", name), device="cpu") / 4
    factors[0] = 1  # the user's own values, with their ties
    return factors.to(tensor.real) if is_inexact(tensor) else torch.ones_like(factors).to(tensor)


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

    def __init__(self, fn: Callable[..., Any], prepared: PreparedCase, transform: PerSample) -> None:
        super().__init__()
        roots = reach(fn).roots if transform.around else {}
        tensors = prepared.named_tensors(prepared.inputs)
        self.holder = _Holder(fn, list(roots.values()))
        self.keywords, self.names, self.wanted = list(prepared.inputs.kwargs), list(tensors), transform.wrt
        # With batch dimensions a sample is a batch of one. Otherwise it is the whole input, scaled.
        self.dims = prepared.batch_dims()
        scaled = [name for name in tensors if is_inexact(tensors[name])] or tensors
        self.factors = {name: _factors(name, tensors[name]) for name in scaled if not self.dims}
        self.weights = [
            cotangent(index, "sample", shape, getattr(torch, dtype)).to(prepared.device)
            for index, (shape, dtype) in enumerate(transform.results)
        ]
        self.labels = {
            f"held.{index}.{name}": f"{root}.{name}".lstrip(".")
            for index, (root, module) in enumerate(roots.items())
            for name, _ in module.named_parameters()
        }

    def forward(self, *given_args: Any) -> dict[str, Tensor]:
        count = len(given_args) - len(self.keywords)
        args, kwargs = given_args[:count], dict(zip(self.keywords, given_args[count:], strict=True))
        given = dict(
            zip(self.names, [tensor.detach() for tensor in pytree.tensors((args, kwargs))], strict=True)
        )
        batch = {
            name: given[name].movedim(dim, 0).unsqueeze(dim % given[name].dim() + 1)
            for name, dim in self.dims.items()
        }
        batch.update(
            {name: (given[name] * factors).to(given[name].dtype) for name, factors in self.factors.items()}
        )
        parameters = {name: p.detach() for name, p in self.holder.named_parameters() if p.requires_grad}

        def weighted(variables: dict[str, Tensor], sample: dict[str, Tensor]) -> Tensor:
            tensors = [variables[name] if name in variables else sample[name] for name in self.names]
            own = {name: variables[name] for name in parameters}
            result = torch.func.functional_call(
                self.holder, own, (pytree.with_tensors((args, kwargs), tensors),)
            )
            results = [tensor for tensor in pytree.tensors(result) if is_inexact(tensor)]
            terms = [
                (tensor * weight).real.sum() for tensor, weight in zip(results, self.weights, strict=True)
            ]
            return sum(terms[1:], terms[0])

        def gradients(part: dict[str, Tensor]) -> dict[str, Tensor]:
            sample = {**given, **part}
            return torch.func.grad(weighted)(
                {**{name: sample[name] for name in self.wanted}, **parameters}, sample
            )

        found = torch.vmap(gradients, randomness="different")(batch)
        return {self.labels.get(name, name): gradient for name, gradient in found.items()}
