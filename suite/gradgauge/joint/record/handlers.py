"""`try` and `except` in the traced code. A graph has no handlers, so a call that needs one runs in eager."""

import re
import sys
import traceback
from collections.abc import Iterable
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from gradgauge.base.objects.pytree import is_inexact
from gradgauge.joint.ir.lines import SUBSTITUTE, Refusal, SourceLine, refusal
from gradgauge.joint.ir.sizes import leaves
from gradgauge.joint.record.syntax import handled_lines


def handled_line() -> SourceLine | None:
    """The line of the traced function that is running under a handler, if there is one."""
    for frame, number in traceback.walk_stack(sys._getframe(1)):
        if (file := frame.f_code.co_filename) == SUBSTITUTE:
            break
        if number in handled_lines(file, frame.f_code):
            return SourceLine(file, number, frame.f_code.co_name)
    return None


def may_reject_data(op: Any, args: Any) -> bool:
    """Indices may be out of range, divisors zero, and matrices singular."""
    tensors = [x for x in leaves(args) if isinstance(x, Tensor) and x.dtype != torch.bool]
    return bool(re.search("linalg|binary_cross_entropy$", op.name())) or not all(map(is_inexact, tensors))


def unraised(what: str, line: SourceLine | None) -> Refusal:
    return refusal(f"it catches an error of {what}, which a graph would not raise", "Catch it outside", line)


def handler_in_backward(codes: Iterable[CodeType]) -> Refusal | None:
    """A backward that raises cannot be run again in eager."""
    for code in codes:
        if lines := handled_lines(code.co_filename, code):
            line = SourceLine(code.co_filename, min(lines), code.co_name)
            return refusal("a hook or custom backward catches errors", "Keep that outside", line)
    return None
