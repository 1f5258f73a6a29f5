"""What a program does to a model between and around its calls."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradgauge.steps.standalone import cotangent, has_gradients


def move_values(tensors: Mapping[str, Tensor], turn: int, through_data: bool = False) -> None:
    """Signs and masks stay. A tensor that is all zeros, as a fresh adapter's is, gets small values."""
    with torch.no_grad():
        for name, x in tensors.items():
            if has_gradients(x) and x.layout == torch.strided and x.numel() and 0 not in x.stride():
                noise = cotangent(turn, name, x.shape, x.dtype).to(x.device)
                fresh = noise / (2 * x[0].numel() ** 0.5) if x.dim() > 1 else noise.abs() / 4
                moved = x * (1 - noise.abs() / 8) if (x != 0).any() else fresh
                (x.data if through_data else x).copy_(moved)


def descend(parameters: Mapping[str, Tensor], decays_all: bool) -> None:
    """Clipped SGD with weight decay. Like `torch.optim`, it passes over a parameter whose `.grad` is None."""
    with torch.no_grad():
        for x in parameters.values():
            if x.grad is not None or decays_all:
                x.mul_(0.9)
            if x.grad is not None:
                gradient = torch.nan_to_num(x.grad.to_dense(), 0, 0, 0)
                x.sub_(gradient / (gradient.abs().max().clamp(min=1) * 64) if x.numel() else gradient)


def live_module(modules: Mapping[str, Any], own: Any, name: str) -> Any:
    """The module that a user would change: its namesake, where the compiled module `own` holds copies."""
    if own is None or any(member is modules[name] for member in own.modules()):
        return modules[name]
    for part in filter(None, name.split(".")):
        own = getattr(own, part)
    return own


def share_attribute(modules: Mapping[str, Any], own: Any, name: str) -> None:
    """Give a scripted module's attribute the value that the original's has now. A trace has none."""
    for owner in sorted(modules, key=len, reverse=True):
        if name.startswith(owner + ".") or not owner:
            attribute = re.split(r"[.\[]", name[len(owner) :].lstrip("."))[0]
            try:
                namesake = live_module(modules, own, owner)
            except AttributeError:
                return
            if namesake is not modules[owner] and hasattr(namesake, attribute):
                setattr(namesake, attribute, getattr(modules[owner], attribute))
            return


def replace_member(owner: Any, name: str) -> None:
    """Put a new parameter or submodule, with other values, in the place of the old one."""
    new = copy.deepcopy(getattr(owner, name))
    move_values({name: new} if isinstance(new, torch.Tensor) else dict(new.named_parameters()), 7)
    setattr(owner, name, new)


def halved(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple([halved(part) for part in value])
    return value * 0.5 if isinstance(value, torch.Tensor) and has_gradients(value) else value


def hook_activation(module: Any, inputs: Any, result: Any) -> None:
    if isinstance(result, torch.Tensor) and result.requires_grad:
        result.register_hook(halved)


def add_hook(module: Any, kind: str) -> Any:
    """Each hook halves what passes through it."""
    if kind == "activation":
        return module.register_forward_hook(hook_activation)
    if kind == "forward":
        return module.register_forward_hook(lambda module, inputs, result: halved(result))
    if kind == "backward":
        return module.register_full_backward_hook(lambda module, gradients, cotangents: halved(gradients))
    return module.register_forward_pre_hook(lambda module, inputs: halved(inputs))


def overwrite(tensor: Tensor, factor: float) -> None:
    with torch.no_grad():
        tensor.mul_(factor)
