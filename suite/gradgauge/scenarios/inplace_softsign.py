"""Softsign in place, written three ways.

Its slope follows from its result, (1 - |y|)², so the backward needs no copy of the input.
"""

import hashlib
import os
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn

from gradgauge.base.util.files import private_folder
from gradgauge.base.util.machine import missing_cpp_compiler
from gradgauge.errors import Unavailable


class _Softsign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(x.div_(x.abs().add_(1)))
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        return gradient * (1 - y.abs()).square()


class AsFunction(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _Softsign.apply(x)


class AsLibraryOp(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.gradgauge.softsign_(x)


class AsCppOp(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.gradgauge_cpp.softsign_(x)


@cache
def _register_library_op() -> torch.library.Library:
    # `custom_op` allows no backward for an op that writes its input, so the kernel is registered directly.
    library = torch.library.Library("gradgauge", "FRAGMENT")
    library.define("softsign_(Tensor(a!) x) -> Tensor(a!)")
    library.impl("softsign_", _Softsign.apply, "CompositeImplicitAutograd")
    return library  # the op lives as long as this object


@cache
def _build_cpp_op() -> None:
    from torch.utils import cpp_extension

    if missing := missing_cpp_compiler():
        raise Unavailable(missing)
    source = Path(__file__).with_suffix(".cpp")
    identity = hashlib.sha256(source.read_bytes() + torch.__file__.encode() + torch.__version__.encode())
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
    folder = private_folder(Path(root) / f"gradgauge-{identity.hexdigest()[:16]}")
    with FileLock(folder / "build.lock"):
        # torch's own lock is a bare file, which a killed build leaves behind to hang every later one.
        (folder / "lock").unlink(missing_ok=True)
        cpp_extension.load("softsign", [str(source)], build_directory=str(folder), is_python_module=False)


def activation(written_as: str) -> nn.Module:
    """A process that loads a saved flow must call this too, to register the op."""
    if written_as == "library_op":
        _register_library_op()
    elif written_as == "cpp_op":
        _build_cpp_op()
    return {"function": AsFunction, "library_op": AsLibraryOp, "cpp_op": AsCppOp}[written_as]()
