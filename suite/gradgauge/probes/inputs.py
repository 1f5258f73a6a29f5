"""Further inputs, made from the user's own so that they stay in the function's domain."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradgauge.base.objects import pytree
from gradgauge.base.objects.pytree import is_inexact
from gradgauge.case import Inputs
from gradgauge.case.cloning import is_ordinary
from gradgauge.case.prepared import PreparedCase
from gradgauge.steps.standalone import seeded


def changed(prepared: PreparedCase, change: Callable[[Tensor], Tensor]) -> Inputs:
    """The case's inputs with other data. Flags, repeated arguments and being no leaf carry over."""
    made: dict[int, Tensor] = {}

    def remake(tensor: Tensor) -> Tensor:
        if id(tensor) in prepared.stateful_arguments or not is_ordinary(tensor):
            return tensor
        if id(tensor) not in made:
            leaf = change(tensor.detach()).requires_grad_(tensor.requires_grad)
            made[id(tensor)] = leaf if tensor.is_leaf else leaf.clone()
        return made[id(tensor)]

    return pytree.map_tensors(remake, prepared.inputs)


def shrunk(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Each value moved a little towards zero, which keeps signs, zeros and bounds such as |x| <= 1."""
    if not is_inexact(tensor):
        return tensor
    factors = 1 - torch.rand(tensor.shape, generator=generator, device="cpu") / 4
    return (tensor * factors.to(tensor.device)).to(tensor.dtype)


def with_new_values(prepared: PreparedCase, sign: int = 1) -> Inputs:
    generator = seeded("values", sign)

    def change(tensor: Tensor) -> Tensor:
        if is_inexact(tensor):
            return shrunk(tensor, generator) * sign
        return tensor.roll(1, 0) if tensor.dim() else tensor

    return changed(prepared, change)
