"""`try` and `except` in the traced code. A graph has no handlers, so a call that needs one runs in eager."""

import sys
import traceback
from collections.abc import Iterable
from types import CodeType

from gradgauge.joint.ir.lines import SUBSTITUTE, Refusal, SourceLine, refusal
from gradgauge.joint.record.syntax import handled_lines


def handled_line() -> SourceLine | None:
    """The line of the traced function that is running under a handler, if there is one."""
    for frame, number in traceback.walk_stack(sys._getframe(1)):
        if (file := frame.f_code.co_filename) == SUBSTITUTE:
            break
        if number in handled_lines(file, frame.f_code):
            return SourceLine(file, number, frame.f_code.co_name)
    return None


def handler_in_backward(codes: Iterable[CodeType]) -> Refusal | None:
    """A backward that raises cannot be run again in eager."""
    for code in codes:
        if lines := handled_lines(code.co_filename, code):
            line = SourceLine(code.co_filename, min(lines), code.co_name)
            return refusal("a hook or custom backward catches errors", "Keep that outside", line)
    return None
