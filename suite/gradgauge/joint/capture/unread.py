"""A stand-in for an object that has no guard. If the function reads it, the trace is abandoned."""

from typing import Any, NoReturn

_READS = """repr str format bytes hash bool len iter next reversed contains getitem delitem call enter exit
float int complex index round neg pos abs invert lt le gt ge eq ne setattr delattr dir fspath"""
_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_BLIND_WRITES = ("append", "appendleft", "extend", "add")


class WasRead(BaseException):
    """No `Exception`, so that the function's own handlers let it pass."""


class Unread:
    """It answers `isinstance`, and takes writes that return nothing, which are kept to be made on each call.

    `thing` is what it stands for. `reads` gets the stand-in itself if anything else is asked of it.
    """

    __slots__ = ("_held",)

    def __init__(self, thing: Any, reads: list["Unread"], writes: list[tuple[Any, ...]]) -> None:
        object.__setattr__(self, "_held", (thing, reads, writes))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(stands_for(self))

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__" or (name in _BLIND_WRITES and _takes(self, name)):
            return object.__getattribute__(self, name)
        _trip(self)

    def __setitem__(self, key: Any, value: Any) -> None:
        _write(self, "__setitem__", key, value)

    def __iadd__(self, items: Any) -> "Unread":
        _write(self, "extend", items)
        return self


def _held(stand_in: Unread) -> Any:
    return object.__getattribute__(stand_in, "_held")


def stands_for(stand_in: Unread) -> Any:
    return _held(stand_in)[0]


def _takes(stand_in: Unread, method: str) -> bool:
    kind = type(stands_for(stand_in))
    return kind.__name__ in ("list", "dict", "set", "deque", "OrderedDict") and hasattr(kind, method)


def _write(stand_in: Unread, method: str, *args: Any) -> None:
    if not _takes(stand_in, method):
        _trip(stand_in)
    _held(stand_in)[2].append((stand_in, method, (list(*args),) if method == "extend" else args))


def _trip(stand_in: Unread, *_: Any, **__: Any) -> NoReturn:
    _held(stand_in)[1].append(stand_in)
    raise WasRead


for _name in (*_READS.split(), *(side + name for name in _BINARY.split() for side in ("", "r"))):
    setattr(Unread, f"__{_name}__", _trip)
for _name in _BLIND_WRITES:
    setattr(Unread, _name, lambda self, item, method=_name: _write(self, method, item))
