"""Hashing a symbolic value or making text of it, as in `heads[str(task.item())]`. No mode sees either."""

import sys
from collections.abc import Collection
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradgauge.base.compat import FakeTensor
from gradgauge.base.objects.threads import on_this_thread
from gradgauge.errors import is_user_file
from gradgauge.joint.ir.lines import Stopped, current_line, is_machinery, refusal
from gradgauge.joint.record.recorder import Recorder
from gradgauge.joint.record.syntax import only_shows_text

_TEXT = "it makes text of a tensor's values", "Print it, or do that outside"


def _caller() -> FrameType:
    """The code that called the stand-in which asks, through `on_this_thread`."""
    return sys._getframe(3)


def _may_use_text(file: str, line: int) -> bool:
    """Libraries write their error messages before they know of an error, so only the user's text counts."""
    return not is_machinery(file) and is_user_file(file) and not only_shows_text(file, line)


def formatted(tensor: Tensor, spec: str) -> str | None:
    """None if a fake tensor's own text will do. It rejects any `spec`."""
    if not spec and not ((line := current_line()) and _may_use_text(line.file, line.number)):
        return None
    if tensor.dim():
        raise refusal(*_TEXT)
    value = Tensor.item(tensor)
    return format(int(value) if isinstance(value, torch.SymInt) else value, spec)


def as_in_eager(recorder: Recorder, items: Collection[int]) -> AbstractContextManager[None]:
    """`items` are the ids of the tensors that stand for floats from `.item()`."""
    tensor_hash, size_hash = FakeTensor.__hash__, torch.SymInt.__hash__
    tensor_text, size_text = FakeTensor.__repr__, torch.SymInt.__repr__

    def is_tensor(thing: Any) -> bool:
        is_float = id(thing) in items and not is_machinery(_caller().f_code.co_filename)
        return isinstance(thing, Tensor) and not is_float

    def hash_tensor(tensor: Any) -> int:
        if id(tensor) in items and not is_machinery(_caller().f_code.co_filename):
            raise Stopped(refusal("it uses a float from .item() as a key", "Do that outside"))
        return tensor_hash(tensor)

    def hash_size(size: Any) -> int:
        if is_user_file(_caller().f_code.co_filename):  # einops, for one, catches the error on purpose
            recorder.errors.append(TypeError("a symbolic size cannot be a key"))
        return size_hash(size)

    def show_tensor(tensor: Any) -> str:
        if _may_use_text((frame := _caller()).f_code.co_filename, frame.f_lineno):
            raise Stopped(refusal(*_TEXT))
        return tensor_text(tensor)

    def show_size(size: Any) -> str:
        is_used = _may_use_text((frame := _caller()).f_code.co_filename, frame.f_lineno)
        return repr(int(size)) if is_used else size_text(size)

    return on_this_thread(
        {
            (torch, "is_tensor"): is_tensor,
            (FakeTensor, "__hash__"): hash_tensor,
            (FakeTensor, "__repr__"): show_tensor,
            (torch.SymInt, "__hash__"): hash_size,
            (torch.SymInt, "__repr__"): show_size,
        }
    )
