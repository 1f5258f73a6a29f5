"""What a saved model keeps beside its JSON: tensors, an engine's builds, and the user's own objects."""

import io
import os
import pickle
import sys
import sysconfig
from collections import Counter, namedtuple
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property, reduce
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from gradgauge.base.objects.holders import slots_of
from gradgauge.errors import UsageError, is_user_file
from gradgauge.joint.ir.sizes import is_laid_out, order_of

_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_PYTHON = "{}.{}".format(*sys.version_info)


class Attachments:
    """`entries` are the archive's, by name."""

    def __init__(self, entries: Mapping[str, bytes] | None = None) -> None:
        self._entries = dict(entries or {})
        self._tensors: list[Tensor] = []
        self._described: dict[int, tuple[Any, tuple[str, dict[str, Any]]]] = {}
        self._opened: dict[str, Any] = {}

    def described(self, value: Any) -> tuple[str, dict[str, Any]]:
        """The kind and the fields of the record that stands for it."""
        if id(value) not in self._described:
            self._described[id(value)] = value, self._attach(value)
        return self._described[id(value)][1]

    def entries(self) -> Iterator[tuple[str, bytes]]:
        torch.save(_without_spare_memory(self._tensors), buffer := io.BytesIO())
        yield "tensors.pt", buffer.getvalue()
        yield from self._entries.items()

    def makers(self) -> dict[str, Callable[..., Any]]:
        return {
            "tensor": self._tensor,
            "bytes": lambda entry: self._entries[entry],
            "global": _imported,
            "object": self._object,
            "class": self._class,
        }

    def _attach(self, value: Any) -> tuple[str, dict[str, Any]]:
        if type(value) in (Tensor, nn.Parameter):
            self._tensors.append(value.detach())
            flags = {"is_parameter": type(value) is nn.Parameter, "requires_grad": value.requires_grad}
            return "tensor", {"number": len(self._tensors) - 1, **flags}
        if type(value) is bytes:
            return "bytes", {"entry": self._add(value)}
        name = {"module": getattr(value, "__module__", None), "name": getattr(value, "__qualname__", None)}
        if not _is_users(value) and _is_reached(value, **name):
            return "global", name
        pickled = {"entry": self._add(_pickled(value)), "python": _PYTHON}
        if not isinstance(value, type):
            return "object", pickled
        base = next(base for base in value.__mro__[1:] if not _is_users(base))
        outline = {"base": base, "fields": getattr(value, "_fields", None), "slots": slots_of(value)}
        return "class", {**pickled, **name, **outline}

    def _add(self, content: bytes) -> str:
        self._entries[entry := f"attached/{len(self._entries)}"] = content
        return entry

    @cached_property
    def _loaded_tensors(self) -> list[Tensor]:
        return torch.load(io.BytesIO(self._entries["tensors.pt"]), weights_only=True)

    def _tensor(self, number: int, is_parameter: bool, requires_grad: bool) -> Tensor:
        tensor = self._loaded_tensors[number]
        return nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)

    def _object(self, entry: str, python: str) -> Any:
        def without_code(module: str, name: str) -> None:
            if python != _PYTHON and module.startswith("cloudpickle") and name == "_make_function":
                raise UsageError(
                    f"it holds a function as the bytecode of Python {python}. Load it with that Python."
                )

        if entry not in self._opened:
            self._opened[entry] = Unpickler(self._entries[entry], without_code).load()
        return self._opened[entry]

    def _class(
        self, entry: str, python: str, module: str, name: str, base: type, fields: Any, slots: Any
    ) -> type:
        """Another Python cannot run its methods, so there it has only its fields."""
        if python == _PYTHON:
            return self._object(entry, python)
        name, members = name.rpartition(".")[2], {"__slots__": slots} if slots else {}
        outline = namedtuple(name, fields, module=module) if fields else type(name, (base,), members)
        return self._opened.setdefault(entry, outline)


class Unpickler(pickle.Unpickler):
    """`replaced` gives what to use in place of a class or a function, or None."""

    def __init__(self, content: bytes, replaced: Callable[[str, str], Any]) -> None:
        super().__init__(io.BytesIO(content))
        self._replaced = replaced

    def find_class(self, module: str, name: str) -> Any:
        return self._replaced(module, name) or super().find_class(module, name)

    def persistent_load(self, saved: Any) -> Any:
        return getattr(torch, saved) if isinstance(saved, str) else saved[0]


class _Pickler(cloudpickle.Pickler):
    def persistent_id(self, thing: Any) -> Any:
        if (
            type(thing) is str
            and os.path.isabs(thing)
            and (thing.endswith(".py") or thing.startswith(_LIBRARIES))
        ):
            return [Path(thing).name]  # no folder of this machine's goes into the file
        # pickle would look for it in the wrong module.
        return str(thing).removeprefix("torch.") if isinstance(thing, torch.memory_format) else None


def _pickled(value: Any) -> bytes:
    """A result's class of the user's own travels in the file."""
    buffer, home = io.BytesIO(), sys.modules.get(value.__module__) if isinstance(value, type) else None
    with ExitStack() as stack:
        if home and _is_users(value) and home.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(home)
            stack.callback(cloudpickle.unregister_pickle_by_value, home)
        _Pickler(buffer).dump(value)
    return buffer.getvalue()


def _is_users(thing: Any) -> bool:
    module = getattr(thing, "__module__", None) or "builtins"
    file = getattr(sys.modules.get(module), "__file__", None) or "<frozen"
    return module == "__main__" or module not in sys.modules or is_user_file(file)


def _imported(module: str, name: str) -> Any:
    return reduce(getattr, name.split("."), import_module(module))


def _is_reached(value: Any, module: Any, name: Any) -> bool:
    try:
        return isinstance(module, str) and isinstance(name, str) and _imported(module, name) is value
    except (ImportError, AttributeError):
        return False


def _without_spare_memory(tensors: list[Tensor]) -> list[Tensor]:
    """`torch.save` writes all the memory behind a view: the whole data set, for a buffer cut from one."""
    sharing = Counter(x.untyped_storage().data_ptr() for x in tensors)

    def is_lone_part(x: Tensor) -> bool:
        memory = x.untyped_storage()
        return sharing[memory.data_ptr()] == 1 and memory.nbytes() > x.nbytes and is_laid_out(x, order_of(x))

    return [x.clone() if is_lone_part(x) else x for x in tensors]
