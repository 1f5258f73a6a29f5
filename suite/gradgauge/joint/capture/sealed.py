"""Uses of the objects that the walk does not enter, since they are large or cannot be copied."""

import linecache
import logging
import re
import sys
import traceback
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum
from functools import partial
from itertools import takewhile
from types import BuiltinFunctionType, FrameType, FunctionType
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from gradgauge.base.objects.threads import on_this_thread
from gradgauge.base.objects.walk import ATOMS
from gradgauge.errors import is_user_file
from gradgauge.joint.guards.ambient import Ambient
from gradgauge.joint.ir.lines import SUBSTITUTE, Stopped, refusal

_SEALED: tuple[Any, ...] = (DataLoader, Dataset, Sampler, logging.Logger, Enum)
_LEVEL_QUESTIONS = ("isEnabledFor", "getEffectiveLevel")


@dataclass
class SealedUses:
    """Guards a length, a level or a value that cannot change. Anything else might be written to.

    Attributes:
        entered: The ids of the holders that are guarded anyway.
        model_caller: Among some frames, the model's for which the first one runs, if there is one.
        unguardable: Hears of a use, with a name for it and that frame.
    """

    ambient: Ambient
    entered: Collection[int]
    model_caller: Callable[[list[FrameType]], FrameType | None]
    unguardable: Callable[[str, str, FrameType], None]

    def noted(self) -> AbstractContextManager[None]:
        reads = {(kind, "__getattribute__"): self._read for kind in _SEALED}
        writes = {(kind, "__setattr__"): partial(self._write, kind.__setattr__) for kind in _SEALED}
        return on_this_thread({**reads, **writes})

    def _write(self, write: Callable[..., None], thing: Any, name: str, value: Any) -> None:
        if is_user_file(sys._getframe(2).f_code.co_filename) and id(vars(thing)) not in self.entered:
            raise Stopped(refusal(f"it assigns to {type(thing).__name__}.{name}", "Do that outside"))
        write(thing, name, value)

    def _read(self, thing: Any, name: str) -> Any:
        value, attributes = object.__getattribute__(thing, name), object.__getattribute__(thing, "__dict__")
        is_fixed = name in ("_name_", "_value_") and _is_immutable(value)
        if name in attributes and id(attributes) not in self.entered and not is_fixed:
            # A property that reads another attribute runs under two frames like these.
            own = sys._getframe().f_code, sys._getframe(1).f_code
            stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code not in own)
            frames = list(takewhile(lambda frame: frame.f_code.co_filename != SUBSTITUTE, stack))
            if caller := self.model_caller(frames):
                self._note(thing, attributes, name, frames, caller)
        return value

    def _note(
        self, thing: Any, attributes: dict[str, Any], name: str, frames: list[FrameType], caller: FrameType
    ) -> None:
        label, value, readers = f"{type(thing).__name__}.{name}", attributes[name], self.ambient.readers
        in_logging = list(takewhile(lambda frame: frame.f_code.co_filename == logging.__file__, frames))
        measured = [frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "__len__"]
        line = linecache.getline(frames[0].f_code.co_filename, frames[0].f_lineno)
        if in_logging:  # a message goes out only while tracing, so its level needs no guard
            if in_logging[-1].f_code.co_name in _LEVEL_QUESTIONS:
                readers[id(thing)] = "a logger's level", partial(_level, thing)
        elif measured and isinstance(whole := measured[-1], _SEALED):
            readers[id(whole)] = f"the length of a {type(whole).__name__}", whole.__len__
        elif 0 < len(re.findall(rf"\blen\([\w.]+\.{name}\)", line)) == line.count(f".{name}"):
            readers[id(thing), name, len] = f"the length of {label}", lambda: len(attributes[name])
        elif type(value) in ATOMS:
            readers[id(thing), name] = label, lambda: repr(attributes.get(name))
        elif _is_immutable(value):
            readers[id(thing), name] = label, lambda: attributes.get(name) is value
        else:
            self.unguardable(f"reads {label}", label, caller)


def _is_immutable(value: Any) -> bool:
    """Or else it is code, or has its own reads noted."""
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return type(value) in ATOMS or isinstance(
        value, (*_SEALED, type, FunctionType, BuiltinFunctionType, partial)
    )


def _level(logger: logging.Logger) -> str:
    return f"{logger.getEffectiveLevel()} {logger.disabled} {logger.manager.disable}"
