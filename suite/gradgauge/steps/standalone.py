"""Helpers that the interpreter imports and a reproducer copies, so that both do the same.

They may use only torch 1.7, Python 3.8 and each other. A script gets them without their annotations.
"""

import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def seeded(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(repr(parts).encode()))


def cotangent(seed: int, name: object, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Random signs and sizes from 0.5 to 1.5: no element is muted, and no two are interchangeable."""
    real = torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32
    size = (*shape, 2) if dtype.is_complex else shape
    draws = torch.empty(size, dtype=real, device="cpu").uniform_(-1, 1, generator=seeded(seed, name))
    draws += (draws >= 0).to(real) - 0.5
    return (torch.view_as_complex(draws) if dtype.is_complex else draws).to(dtype)


def only(tensors: Mapping[str, Tensor], names: Collection[str] | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if names is None or name in names}


def weighted_sum(results: Sequence[Tensor]) -> Tensor:
    """A scalar with uneven weights. Unlike `cotangent`, a compiler can trace it."""
    parts = [part for y in results for part in ([y.real, y.imag] if y.is_complex() else [y])]
    parts = [part.reshape(-1) for part in parts if part.is_floating_point()]
    places = [torch.arange(len(part), device=part.device) * 17 + 5 * n for n, part in enumerate(parts)]
    terms = [(part * (at % 37 * 2 - 37).to(part.dtype) / 32).sum() for part, at in zip(parts, places)]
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
