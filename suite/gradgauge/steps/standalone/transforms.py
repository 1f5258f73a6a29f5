"""Function transforms that a compiler can trace."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor


def uneven_like(x: Tensor, number: int) -> Tensor:
    """Weights that differ from place to place. Unlike `cotangent`, a compiler can trace them."""
    places = torch.arange(x.numel(), device=x.device) * 17 + 5 * number
    return ((places % 37 * 2 - 37).to(x.dtype) / 32).reshape(x.shape)


def weighted_sum(results: Sequence[Tensor]) -> Tensor:
    parts = [part for y in results for part in ([y.real, y.imag] if y.is_complex() else [y])]
    parts = [part.reshape(-1) for part in parts if part.is_floating_point()]
    terms = [(part * uneven_like(part, number)).sum() for number, part in enumerate(parts)]
    return sum(terms[1:], terms[0])


class Differentiated(torch.nn.Module):
    """Derivatives of `fn`, which maps the tensors with these `names` to a list. Dynamo can trace this.

    They are taken for the tensors in `wrt`, and for the parameters of `modules` that require grad.
    """

    def __init__(
        self, fn: Callable[..., list[Tensor]], names: list[str], wrt: Collection[str], modules: Any
    ) -> None:
        super().__init__()
        self.names, self.wrt, self.inner = names, wrt, Holder(fn, modules.values())
        self.labels = {
            f"held.{index}.{name}": f"{root}.{name}".lstrip(".")
            for index, (root, module) in enumerate(modules.items())
            for name, _ in module.named_parameters()
        }

    def variables(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        own = {name: p.detach() for name, p in self.inner.named_parameters() if p.requires_grad}
        return {**{name: given[name] for name in self.wrt}, **own}

    def results(self, variables: dict[str, Tensor], given: dict[str, Tensor]) -> list[Tensor]:
        tensors = tuple([variables[name] if name in variables else given[name] for name in self.names])
        own = {name: tensor for name, tensor in variables.items() if name in self.labels}
        return torch.func.functional_call(self.inner, own, tensors) if own else self.inner(*tensors)


class Holder(torch.nn.Module):
    """Lets `functional_call` reach the modules behind any callable."""

    def __init__(self, fn: Callable[..., Any], modules: Any) -> None:
        super().__init__()
        self.held, self.call = torch.nn.ModuleList(modules), (fn,)

    def forward(self, *tensors: Tensor) -> Any:
        return self.call[0](*tensors)


class PerSampleGradients(Differentiated):
    """A sample is one entry along the dimensions in `dims`. Without any, it is the whole input, scaled."""

    def __init__(self, *arguments: Any, dims: Any) -> None:
        super().__init__(*arguments)
        self.dims = dict(dims)

    def forward(self, *tensors: Tensor) -> dict[str, Tensor]:
        given = dict(zip(self.names, [tensor.detach() for tensor in tensors]))
        batch = {
            n: given[n].movedim(dim, 0).unsqueeze(dim % given[n].dim() + 1) for n, dim in self.dims.items()
        }
        floats = {name: x for name, x in given.items() if x.is_floating_point() or x.is_complex()}
        batch = batch or {name: torch.stack([x, x * 0.875, x * 0.75]) for name, x in floats.items()}
        batch = batch or {name: torch.stack([x, x]) for name, x in given.items()}

        def gradients(part: dict[str, Tensor]) -> dict[str, Tensor]:
            sample = {**given, **part}
            return torch.func.grad(lambda v: weighted_sum(self.results(v, sample)))(self.variables(sample))

        found = torch.vmap(gradients, randomness="different")(batch)
        return {self.labels.get(name, name): gradient for name, gradient in found.items()}


class Tangents(Differentiated):
    """Forward mode, by `torch.func.jvp` or with dual tensors."""

    def __init__(self, *arguments: Any, dual: bool) -> None:
        super().__init__(*arguments)
        self.dual = dual

    def forward(self, *tensors: Tensor) -> dict[str, Tensor | None]:
        given = dict(zip(self.names, [tensor.detach() for tensor in tensors]))
        variables = {name: x.contiguous() for name, x in self.variables(given).items()}
        tangents = {name: uneven_like(x, number) for number, (name, x) in enumerate(variables.items())}

        def results(moved: dict[str, Tensor]) -> list[Tensor]:
            return [y for y in self.results(moved, given) if y.is_floating_point() or y.is_complex()]

        if self.dual:
            mode = torch.autograd.forward_ad
            with mode.dual_level():
                duals = {name: mode.make_dual(x, tangents[name]) for name, x in variables.items()}
                found = [mode.unpack_dual(y).tangent for y in results(duals)]
        else:
            found = torch.func.jvp(results, (variables,), (tangents,))[1]
        return {f"result {number + 1}": tangent for number, tangent in enumerate(found)}


class TangentsByDifferences(Differentiated):
    """What `Tangents` should give, from the function's values alone."""

    def __init__(self, *arguments: Any, step: float) -> None:
        super().__init__(*arguments)
        self.step = step

    def forward(self, *tensors: Tensor) -> dict[str, Tensor]:
        given = dict(zip(self.names, [tensor.detach() for tensor in tensors]))
        numbered = list(enumerate(self.variables(given).items()))
        ahead, behind = (
            self.results({name: x + step * uneven_like(x, number) for number, (name, x) in numbered}, given)
            for step in (self.step, -self.step)
        )
        found = [
            (a - b) / (2 * self.step)
            for a, b in zip(ahead, behind)
            if a.is_floating_point() or a.is_complex()
        ]
        return {f"result {number + 1}": tangent for number, tangent in enumerate(found)}
