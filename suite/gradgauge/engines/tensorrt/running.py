"""Runs a plan. Torch-TensorRT hands TensorRT each input's address, and checks almost nothing about it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from gradgauge.engines.alignment import aligned
from gradgauge.engines.segmented import Plan
from gradgauge.engines.symbols import Sizes

_ALIGNMENT = 256  # bytes
_FIXED: Sizes = {}


def gpu_of(values: Sequence[Any]) -> torch.device | None:
    return next((value.device for value in values if isinstance(value, Tensor) and value.is_cuda), None)


def on_gpu(device: torch.device | None) -> AbstractContextManager[object]:
    """Torch-TensorRT builds for the current GPU, and loads and runs on it, wherever the tensors are."""
    return torch.cuda.device(device) if device and device.type == "cuda" else nullcontext()


class LoadedPlan:
    """`load` is called on the first run, when the GPU is known."""

    def __init__(self, plan: Plan, load: Callable[[], Callable[..., Any]]) -> None:
        self._plan, self._load = plan, load
        self._module: Callable[..., Any] | None = None

    def __call__(self, inputs: list[Tensor], sizes: Sizes = _FIXED) -> list[Tensor]:
        plan = self._plan
        self._refuse_outside_profile(sizes)
        device = gpu_of(inputs) or plan.device
        given = [_readable(tensor, device) for tensor in inputs]
        given += [
            torch.empty(size.at(sizes), dtype=torch.bool, device=device) for size in plan.formulas.values()
        ]
        with on_gpu(device):
            self._module = self._module or self._load()
            made = self._module(*given)
        made = made if isinstance(made, list | tuple) else [made]
        return [y.reshape(spec.at(sizes).shape) for y, spec in zip(made, plan.outputs.values(), strict=True)]

    def _refuse_outside_profile(self, sizes: Sizes) -> None:
        """The library's Python runtime would go on with the shapes of the call before."""
        ranges = self._plan.ranges
        for name, size in sizes.items() if ranges else ():
            if ranges and not ranges.smallest[name] <= size <= ranges.largest[name]:
                raise ValueError(
                    f"This engine was built for {name} from {ranges.smallest[name]} to "
                    f"{ranges.largest[name]}, and got {size}. Build it with a greater largest_size."
                )


def _readable(tensor: Tensor, device: torch.device | None) -> Tensor:
    """A 0-d CPU tensor is a legal operand of a CUDA op, and a slice may start at any address."""
    tensor = tensor.to(device)
    if tensor.is_neg() or not tensor.data_ptr():  # autograd's lazy negation and its all-zero tensors
        tensor = tensor.clone()
    return aligned(tensor.contiguous(), _ALIGNMENT)
