"""Whether a run will be on a GPU, for a process that plans it and never imports torch."""

import ctypes
import subprocess
import sys
from functools import cache
from pathlib import Path


def means_cuda(device: str) -> bool:
    device = device.strip().lower()
    return _torch_has_gpu() if device == "auto" else device.startswith("cuda")


@cache
def _torch_has_gpu() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:  # no driver, so asking torch would only cost seconds
        return False
    # In another process: one that has initialised CUDA cannot fork. The caller's folder stays off its path.
    program = "import torch; raise SystemExit(not torch.cuda.is_available())"
    asked = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True
    )
    return asked.returncode == 0
