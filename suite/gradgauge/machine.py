"""What this machine has. Importing this does not import torch."""

import os
import platform
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import gradgauge


def cores() -> list[int]:
    """The cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def missing_cpp_compiler() -> str | None:
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if shutil.which(compiler):
        return None
    return f"The C++ compiler {compiler!r} was not found. Install g++, or name another in the CXX variable."


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def environment(device: str) -> dict[str, Any]:
    """What a result depends on. It names no host and no path, so that it can be published."""
    import torch

    found = {
        "torch": str(torch.__version__),
        "device": device,
        "python": platform.python_version(),
        "gradgauge": gradgauge.__version__,
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _processor(),
        "cores": len(cores()),
    }
    if device.startswith("cuda"):
        found |= {"gpu": torch.cuda.get_device_name(device), "cuda": torch.version.cuda}
    return found
