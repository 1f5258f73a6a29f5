"""Asking uv what the package index has, and installing it. uv's own settings choose the index."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from gradgauge.errors import UsageError


class NoSolution(UsageError):
    """The index has no versions that meet the requirements."""


class Unreachable(UsageError):
    """uv got no answer, so nothing is known of the index."""


@dataclass(frozen=True)
class Pin:
    version: str
    needed_by: tuple[str, ...] = ()


def uv(*words: str, given: Iterable[str] = ()) -> str:
    """Run it for this Python. `given` are the lines of its standard input."""
    from uv import find_uv_bin

    command = [find_uv_bin(), *words, "--python", sys.executable, "--quiet", "--color", "never"]
    done = subprocess.run(command, input="\n".join(given), capture_output=True, text=True, errors="replace")
    if not done.returncode:
        return done.stdout
    reason = " ".join(done.stderr.split()).removeprefix("error: ").rstrip(".")
    if "No solution found" in reason and "network was disabled" not in reason:
        raise NoSolution(f"{reason.partition('cause: ')[2] or reason}.")
    raise Unreachable(f"uv failed: {reason}. Check the network, the free space and uv's index settings.")


def pinned(versions: Mapping[str, str]) -> list[str]:
    return [f"{name}=={version}" for name, version in sorted(versions.items())]


def resolve(
    requirements: Iterable[str], *options: str, preferred: Mapping[str, str] | None = None
) -> dict[str, Pin]:
    with tempfile.TemporaryDirectory(prefix="gradgauge-") as folder:
        file = Path(folder, "pins.txt")
        file.write_text("\n".join(pinned(preferred or {})))  # uv keeps an earlier output's versions if it can
        form = ("--no-header", "--annotation-style", "line", "--output-file", str(file))
        uv("pip", "compile", "-", *form, *options, given=requirements)
        lines = re.findall(r"^([\w.-]+)==([^\s;]+)[^#\n]*(?:# via (.*))?", file.read_text(), re.MULTILINE)
    return {name: Pin(version, tuple(via.split(", "))) for name, version, via in lines}


def newest(requirement: str) -> str:
    return next(iter(resolve([requirement], "--no-deps").values())).version


def has(versions: Mapping[str, str]) -> bool:
    try:
        resolve(pinned(versions), "--no-deps")
    except NoSolution:
        return False
    return True


def download_bytes(versions: Mapping[str, str]) -> dict[str, int]:
    """For those packages whose index gives a size."""
    lock = uv("pip", "compile", "-", "--no-deps", "--format", "pylock.toml", given=pinned(versions))
    sizes = {}
    for package in lock.split("[[packages]]")[1:]:
        name = re.search(r'name = "(.*?)"', package)
        size = re.search(r"\bsize = (\d+)", package.partition("wheels = ")[2] or package)
        if name and size:
            sizes[name[1]] = int(size[1])
    return sizes


def install(versions: Mapping[str, str], folder: Path) -> None:
    # Where Python may not keep its bytecode, every import of torch would compile it anew.
    compiled = ["--compile-bytecode"] * sys.dont_write_bytecode
    uv("pip", "install", "--no-deps", *compiled, "--target", str(folder), "-r", "-", given=pinned(versions))
