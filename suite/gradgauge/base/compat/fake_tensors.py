"""Tensors without data, on which a function is traced."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradgauge.base.compat.dispatcher import enable_python_dispatcher
from gradgauge.base.compat.names import private

if TYPE_CHECKING:
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
else:
    FakeTensor = private("torch._subclasses.fake_tensor.FakeTensor")
    FakeTensorMode = private("torch._subclasses.fake_tensor.FakeTensorMode")

tensor_metadata = private("torch.fx.passes.shape_prop._extract_tensor_metadata")
_functorch_config = private("torch._functorch.config")
_ShapeEnv = private("torch.fx.experimental.symbolic_shapes.ShapeEnv")


def new_fake_mode() -> FakeTensorMode:
    with _functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(shape_env=_ShapeEnv(), allow_non_fake_inputs=True, allow_fallback_kernels=False)


@contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    with mode, enable_python_dispatcher(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*grad attribute of a Tensor that is not a leaf.*")
        yield


def fake_tensor(mode: FakeTensorMode, shell: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A tensor of the meta device, as a fake one on `device`."""
    return mode.fake_tensor_converter.from_meta_and_device(mode, shell, device)


def is_fake_attribute(name: str) -> bool:
    """Whether a fake tensor may gain this attribute by itself."""
    return "_memo" in name or name in ("binding", "constant", "_wrapped_number")


def mark_as_parameter(fake: Any) -> None:
    fake._is_param = True


def gradient_edge(tensor: Tensor) -> torch.autograd.graph.GradientEdge:
    """torch views a leaf to find its edge. With symbolic sizes, torch 2.8 has that kernel only in Python."""
    with enable_python_dispatcher():
        return torch.autograd.graph.get_gradient_edge(tensor)


def accumulates_grad(leaf: Tensor) -> bool:
    """Whether a gradient can arrive at this leaf, which only a view of it shows."""
    with enable_python_dispatcher(), torch.inference_mode(False), torch.enable_grad():
        node: Any = leaf.view_as(leaf).grad_fn
    return node.next_functions[0][0] is not None
