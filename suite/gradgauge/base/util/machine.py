"""What this machine has. Importing this does not import torch."""

import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import gradgauge
from gradgauge.base.util import packages

_CPU_INFO = Path("/proc/cpuinfo")
_MODEL_NUMBERS = ("cpu family", "model", "CPU implementer", "CPU part")  # two of x86, two of Arm


def cores() -> list[int]:
    """The cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def missing_cpp_compiler() -> str | None:
    compiler = os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))
    if shutil.which(compiler):
        return None
    return f"The C++ compiler {compiler!r} was not found. Install g++, or name another in the CXX variable."


def without_home(path: Path | str) -> str:
    """A path for a stored command. One in the home folder starts from the current folder or from `~`."""
    home, here = Path.home(), Path.cwd()
    if home == home.parent or not Path(path).is_relative_to(home):
        return str(path)
    if here.is_relative_to(home) and Path(path).is_relative_to(here):
        relative = str(Path(path).relative_to(here))
        return f"./{relative}" if relative.startswith(("-", "~")) else relative
    return str("~" / Path(path).relative_to(home))


def processor() -> str:
    """Its name and its model's numbers, since a virtual machine gives many generations one name."""
    facts = {}
    with suppress(OSError):
        lines = (line.partition(":") for line in _CPU_INFO.read_text().splitlines())
        facts = {key.strip(): value.strip() for key, _, value in lines}
    name = facts.get("model name", platform.machine())
    return ", ".join([name, *(f"{key} {facts[key]}" for key in _MODEL_NUMBERS if key in facts)])


def _commit(folder: Path) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        asked = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
        return subprocess.run(asked, cwd=folder, capture_output=True, text=True, timeout=10).stdout.strip()
    return None


def environment(device: str, home: Path) -> dict[str, Any]:
    """What a result depends on, with the commit of the repository around `home`.

    It names no host and no path, so that it can be published.
    """
    import torch

    found: dict[str, Any] = {
        "torch": str(torch.__version__),
        "device": device,
        "python": platform.python_version(),
        "gradgauge": gradgauge.__version__,
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": processor(),
        "cores": len(cores()),
    }
    if commit := _commit(home):
        found["commit"] = commit
    if device.startswith("cuda"):
        found |= {"gpu": torch.cuda.get_device_name(device), "cuda": torch.version.cuda}
    used = packages.in_use()
    found["packages"] = {package.name: package.version for package in used}
    if local := [package.name for package in used if package.is_local]:
        found["local_packages"] = local
    return found


def memory_limit() -> float:
    """The bytes that one cell may take."""
    import psutil

    if gibibytes := os.environ.get("GRADGAUGE_MEMORY_GIB"):
        return float(gibibytes) * 2**30
    return 0.9 * psutil.virtual_memory().available + psutil.Process().memory_info().rss
