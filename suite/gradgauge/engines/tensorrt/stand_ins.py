"""Lets Torch-TensorRT lower, partition and build where there is no GPU.

Only its questions about the device are answered; `torch.cuda.is_available()` stays False. Nothing is
replaced where there is a GPU, and everything is put back on the way out. Tried on Torch-TensorRT 2.13.
"""

import importlib
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

from gradgauge.errors import UsageError, summarise

_INSTALL = (
    f"Install it with: pip install torch-tensorrt-rtx torch=={torch.__version__.partition('+')[0]} "
    "(or torch-tensorrt, for standard TensorRT)"
)
# Any data-centre card will do: the answer only tells Torch-TensorRT that this is not a Jetson.
_CAPABILITY = (9, 0)
# Replacements are process-wide, so two threads must not undo them in the wrong order.
_lock = threading.RLock()


def missing() -> str | None:
    return None if find_spec("torch_tensorrt") else f"Torch-TensorRT is not installed. {_INSTALL}"


@contextmanager
def torch_tensorrt() -> Iterator[ModuleType]:
    """The library, usable until the block ends."""
    if reason := missing():
        raise UsageError(reason)
    if torch.cuda.is_available():
        yield _imported()
        return
    # torch keeps references to these queries as it loads its compiler, so that goes first.
    importlib.import_module("torch._inductor.constant_folding")
    importlib.import_module("torch._dynamo")
    with _lock, ExitStack() as replaced:
        replaced.enter_context(patch("torch.cuda.get_device_capability", lambda device=None: _CAPABILITY))
        replaced.enter_context(patch("torch.cuda.current_device", lambda: 0))
        replaced.enter_context(patch("torch.cuda.mem_get_info", lambda device=None: (1, 1)))
        library = sys.modules.get("torch_tensorrt") or _imported_without_runtime()
        convert = library.Device.to

        def to(device: Any, kind: type, *args: Any, **kwargs: Any) -> Any:
            return torch.device("cpu") if kind is torch.device else convert(device, kind, *args, **kwargs)

        replaced.enter_context(patch.object(library.Device, "to", to))
        yield library


def _imported_without_runtime() -> ModuleType:
    """In its Python-only mode: the C++ runtime links against CUDA."""
    is_file = os.path.isfile

    def shown(path: Any) -> bool:
        return is_file(path) and not os.path.basename(str(path)).startswith(("libtorchtrt", "torchtrt"))

    with ExitStack() as replaced:
        replaced.enter_context(patch("os.path.isfile", shown))
        if not hasattr(torch._C, "_CudaDeviceProperties"):
            replaced.enter_context(patch.object(torch._C, "_CudaDeviceProperties", object, create=True))
        return _imported()


def _imported() -> ModuleType:
    show = warnings.showwarning
    before = logging.root.manager.disable
    # It logs each optional package that it misses, some as errors.
    logging.disable(logging.ERROR)
    try:
        return importlib.import_module("torch_tensorrt")
    except Exception as error:
        raise UsageError(
            f"Torch-TensorRT cannot be imported ({summarise(error)}). "
            f"Its version must match torch's. {_INSTALL}"
        ) from error
    finally:
        logging.disable(before)
        # It sends every warning of the process to a log that nobody reads, autograd's included.
        if warnings.showwarning is not show:
            logging.captureWarnings(False)
