"""Changes that only one thread sees."""

import gc
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from gradgauge.base import compat
from gradgauge.errors import Unfit, is_user_file

_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")
_thread = threading.local()


def others_run_user_code() -> bool:
    """Whether another thread runs the user's code, or is a pool's and may begin to at any moment."""
    if threading.active_count() == 1:
        return False
    harmless = {threading.get_ident(), compat.caller_of_this_backward(), *compat.compiler_threads()}
    return any(
        is_user_file(frame.f_code.co_filename) or frame.f_globals.get("__name__") in _POOLS
        for thread, top in sys._current_frames().items()
        if thread not in harmless
        for frame, _ in traceback.walk_stack(top)
    )


@contextmanager
def not_collecting() -> Iterator[None]:
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def on_this_thread(stand_ins: Mapping[tuple[Any, str], Callable[..., Any]]) -> Iterator[None]:
    """This thread calls the stand-in for each owner's function of that name. Others call the function."""
    thread = [threading.get_ident()]

    def either(own: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (own if threading.get_ident() in thread else plain)(*args, **kwargs)

    with ExitStack() as stack:
        stack.callback(thread.clear)  # for whoever has kept one of these functions
        for (owner, name), own in stand_ins.items():
            stack.enter_context(patch.object(owner, name, either(own, getattr(owner, name))))
        yield


class PerThread:
    """An attribute of a class that is `own` for one thread, and `shared` for all others.

    `is_assigned` says whether that thread's code assigns to an attribute of this name.
    """

    def __init__(self, kind: type, name: str, own: Any, is_assigned: bool) -> None:
        self.kind, self.name, self.own, self.is_assigned = kind, name, own, is_assigned
        self.shared: Any = None

    @property
    def value(self) -> Any:
        return self.own if own_attributes().get((self.kind, self.name)) is self else self.shared

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        bind = getattr(type(value := self.value), "__get__", None)
        return bind(value, instance, owner) if bind else value


class PerThreadProperty(PerThread):
    def __set__(self, instance: Any, value: Any) -> None:
        self.value.__set__(instance, value)


def own_attributes() -> dict[tuple[type, str], PerThread]:
    """Those that this thread has `installed`."""
    return vars(_thread).setdefault("attributes", {})


@contextmanager
def installed(attributes: Iterable[PerThread]) -> Iterator[None]:
    """The block's thread has its own value of each. Raises `Unfit` if anyone has assigned to one."""
    own = own_attributes()
    new = {(x.kind, x.name): x for x in attributes if (x.kind, x.name) not in own and x.name in vars(x.kind)}
    own.update(new)
    for (kind, name), attribute in new.items():
        attribute.shared = vars(kind)[name]
        type.__setattr__(kind, name, attribute)
    try:
        yield
    finally:
        assigned = [
            place for place, attribute in new.items() if vars(place[0]).get(place[1]) is not attribute
        ]
        for place, attribute in new.items():
            del own[place]
            if attribute.is_assigned or place not in assigned:
                type.__setattr__(*place, attribute.shared)
    for kind, name in assigned:
        raise Unfit(f"another thread is running, and {kind.__name__}.{name} was assigned during the call")
