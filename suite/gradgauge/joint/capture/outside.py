"""Functions whose answer comes from outside the program's objects, such as a clock's or a file's."""

import os
from collections.abc import Callable
from types import FrameType
from typing import Any

# Whatever asks the operating system ends in a C function of one of these modules.
_SYSTEM = {os.name, "time", "select", "resource", "_socket", "_locale", "_posixsubprocess", "_uuid"}
_ANSWER_NOTHING = ("fspath", "_path_normpath", "_path_splitroot_ex", "sleep", "strptime")
_OF_THE_PROCESS = ("getpid", "cpu_count", "sched_getaffinity")
# These ask the system for their own ends, and pass no answer on.
_KEEP_IT = (
    "importlib",
    "_frozen_importlib",
    "logging",
    "warnings",
    "linecache",
    "traceback",
    "inspect",
    "torch",
)
# Those that ask from C, or from PyTorch's code.
NAMED = {
    "open",
    "input",
    "load",
    "fromfile",
    "from_file",
    "datetime.now",
    "datetime.utcnow",
    "date.today",
    "datetime.today",
}
# A library asks the further ones for its own bookkeeping.
NAMED_FOR_USERS = {
    *NAMED,
    *("globals", "eval", "exec", "getrecursionlimit", "getcontext", "geterr", "is_anomaly_enabled"),
    *("get_ident", "current_thread", "active_count", "is_alive", "lock.locked", *_OF_THE_PROCESS),
    *("initial_seed", "Generator.initial_seed", "Generator.get_state", "__subclasses__"),
}


def name_of(called: Any) -> str:
    """A C method of `type` is qualified by whichever class it was called on."""
    name: str = getattr(called, "__qualname__", "")
    return "__subclasses__" if name.endswith(".__subclasses__") else name


def system_call(
    called: Any, frame: Any, is_the_models: Callable[[FrameType], bool]
) -> tuple[str, FrameType] | None:
    """If this C function asks the system on the model's behalf: what the model called, and its frame."""
    name = getattr(called, "__name__", "")
    asks = getattr(called, "__module__", None) in _SYSTEM or called is open
    if not asks or name in (*_ANSWER_NOTHING, *_OF_THE_PROCESS):
        return None
    while frame and not is_the_models(frame):
        if frame.f_globals.get("__name__", "").partition(".")[0] in (*_KEEP_IT, "gradgauge"):
            return None
        name, frame = frame.f_code.co_name, frame.f_back
    return (name, frame) if frame else None
