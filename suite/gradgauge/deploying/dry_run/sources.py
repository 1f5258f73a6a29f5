"""The lines of source behind a graph's nodes."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from gradgauge.errors import is_user_file

_FRAME = re.compile(r'File "([^"<][^"]*)", line (\d+)')
_PLUMBING = tuple(f"{folder}/" for folder in (Path(torch.__file__).parent, Path(__file__).parents[2]))


def telling_line(frames: Iterable[Any]) -> str | None:
    """The innermost line of the user's, or else of a model from a library.

    Frames go from the outermost in, and each starts with a file and a line number.
    """
    inward = [frame for frame in frames if not frame[0].startswith("<")][::-1]
    users = (frame for frame in inward if is_user_file(frame[0]))
    libraries = (frame for frame in inward if _is_a_models(frame[0]))
    found = next(users, None) or next(libraries, None)
    return f"{Path(found[0]).name}:{found[1]}" if found else None


def _is_a_models(file: str) -> bool:
    installed = "site-packages" in file or "dist-packages" in file
    return installed and not file.startswith(_PLUMBING) and "/torch_tensorrt/" not in file


@cache
def line_in(traceback: str) -> str | None:
    return telling_line((file, int(number)) for file, number in _FRAME.findall(traceback))


def lines_of(nodes: Iterable[Node]) -> tuple[str, ...]:
    found = (line_in(node.meta.get("stack_trace") or "") for node in nodes)
    return tuple(dict.fromkeys(line for line in found if line))
