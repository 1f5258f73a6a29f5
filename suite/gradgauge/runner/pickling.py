"""Sending live objects to a worker: lambdas, notebook classes, and tensors that share memory."""

import importlib.machinery
import io
import linecache
import marshal
import pickle
import sys
import types
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects.walk import Edge
from gradgauge.case.cloning import is_ordinary, overlapping_storages
from gradgauge.errors import is_user_file

# Settings that change what a compiler does.
_CONFIGS = ("torch._dynamo.config", "torch._functorch.config", "torch._inductor.config")


def _scope(name: str, file: str | None) -> dict[str, Any]:
    """A real module for functions that came by value: Dynamo looks their globals up by module name."""
    if name not in sys.modules or (name == "__main__" and sys.modules[name].__spec__ is not None):
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update({"__file__": file} if file else {})
    return vars(sys.modules[name])


@dataclass(frozen=True)
class ScopeOf:
    module: types.ModuleType

    def __reduce__(self) -> tuple[Any, ...]:
        return _scope, (self.module.__name__, getattr(self.module, "__file__", None))


def _is_importable(name: str, module: types.ModuleType) -> bool:
    top = sys.modules.get(name.partition(".")[0])
    if name == "__main__" or top is None:
        return False
    for finder in sys.meta_path:
        if "pytest" not in type(finder).__module__ and (spec := finder.find_spec(top.__name__, None)):
            return spec.origin == getattr(top, "__file__", None) and (
                spec.origin is not None or _lies_under(module, spec)
            )
    return False


def _lies_under(module: types.ModuleType, package: importlib.machinery.ModuleSpec) -> bool:
    return any(
        Path(module.__file__ or "").is_relative_to(folder)
        for folder in package.submodule_search_locations or ()
    )


def _local_modules() -> list[types.ModuleType]:
    """The user's modules that a worker could not import: the main script, a notebook, some test files."""
    return [
        module
        for name, module in list(sys.modules.items())
        if type(module) is types.ModuleType
        and module.__name__ == name
        and (name == "__main__" or (vars(module).get("__file__") and is_user_file(vars(module)["__file__"])))
        and not _is_importable(name, module)
    ]


# A graph only points at the classes that it uses, such as `torch.no_grad`. The loaded module owns them.
_LOADED: list[Any] = []


def _load_script(saved: bytes) -> Any:
    return compat.load_script(io.BytesIO(saved))


def _function_from(saved: bytes, name: str) -> Any:
    _LOADED.append(module := _load_script(saved))
    graph = module.forward.inlined_graph
    graph.eraseInput(0)  # the `self` that saving added
    return compat.function_from_graph(name, graph)


def _view(base: Tensor, shape: torch.Size, stride: tuple[int, ...], offset: int) -> Tensor:
    return base.as_strided(shape, stride, base.storage_offset() + offset)


def _views_a_leaf(tensor: Tensor) -> bool:
    return tensor._base is not None and tensor._base.is_leaf and tensor._base.dtype == tensor.dtype


def _result_of_an_op(data: Tensor) -> Tensor:
    return data.requires_grad_().clone()


def _overlap_again(groups: list[list[tuple[Tensor, int]]], last: Any) -> Any:
    """Each tensor comes with the place at which its storage starts in its group's memory."""
    for group in groups:
        spans = {(old := x.untyped_storage()): slice(start, start + old.nbytes()) for x, start in group}
        memory = group[0][0].new_empty(max(span.stop for span in spans.values()), dtype=torch.uint8)
        new = {
            old: torch.from_dlpack(memory[span]).untyped_storage().copy_(old) for old, span in spans.items()
        }
        for x, _ in group:
            x.data = x.new_empty(0).set_(new[x.untyped_storage()], x.storage_offset(), x.shape, x.stride())
    return last


@dataclass(frozen=True)
class _Last:
    """Loads as its value, and joins the storages that `torch.save` separated, as NumPy's slices make."""

    value: Any


class Pickler(cloudpickle.Pickler):
    def __init__(self, file: Any, protocol: int | None = None) -> None:
        super().__init__(file, protocol)
        self._tensors: list[Tensor] = []
        self.globals_ref.update({id(vars(module)): ScopeOf(module) for module in _local_modules()})

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, types.CodeType):  # cloudpickle drops the file name, which TorchScript needs
            return marshal.loads, (marshal.dumps(thing),)
        if isinstance(thing, compat.ScriptModule):
            return _load_script, (thing.save_to_buffer(),)
        if isinstance(thing, compat.ScriptFunction):
            return _function_from, (thing.save_to_buffer({}), thing.name)
        if isinstance(thing, _Last):
            return _overlap_again, (list(overlapping_storages(self._tensors)), thing.value)
        if isinstance(thing, Tensor) and is_ordinary(thing) and (thing.is_leaf or _views_a_leaf(thing)):
            self._tensors.append(thing)
        if isinstance(thing, Tensor) and not thing.is_leaf:  # pickle would make it a leaf
            base = thing._base
            if base is not None and base.dtype == thing.dtype and base.requires_grad:
                offset = thing.storage_offset() - base.storage_offset()
                return _view, (base, thing.shape, thing.stride(), offset)
            return _result_of_an_op, (thing.detach(),)
        return super().reducer_override(thing)


@dataclass(frozen=True)
class Parcel:
    """A file of live objects. Calling a `part` of it, in a worker, gives that object."""

    path: Path

    @classmethod
    def pack(
        cls,
        things: list[Any],
        variables: list[Edge],
        path: Path,
        pickler: type = Pickler,
        *,
        with_sources: bool = True,
    ) -> "Parcel":
        """The globals among `variables` travel with their present values, which a new import would lose."""
        local = _local_modules()
        by_value = {module.__name__ for module in local}
        overrides = [
            (scope["__name__"], variable.name, variable.value)
            for variable in variables
            if (scope := variable.scope) is not None
            and scope.get("__name__") in sys.modules.keys() - by_value
            and is_user_file(scope.get("__file__") or "")
        ]
        # A notebook's cells exist only here, and TorchScript needs their source.
        cells = {
            name: entry
            for name, entry in linecache.cache.items()
            if with_sources and len(entry) == 4 and entry[1] is None and is_user_file(name)
        }
        configs = {name: _changed_settings(name) for name in _CONFIGS if name in sys.modules}
        with ExitStack() as stack:
            for module in local:
                if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                    cloudpickle.register_pickle_by_value(module)
                    stack.callback(cloudpickle.unregister_pickle_by_value, module)
            pickling: Any = types.SimpleNamespace(Pickler=pickler, __name__="pickle")
            contents = things, overrides, cells, configs, _Last(torch.get_default_dtype())
            torch.save(contents, path, pickle_module=pickling, pickle_protocol=pickle.HIGHEST_PROTOCOL)
        return cls(path)

    def part(self, index: int) -> Any:
        return _unpacked(self.path)[index]


def _changed_settings(name: str) -> dict[str, Any]:
    changed = sys.modules[name]._get_dict(skip_default=True)
    return {key: value for key, value in changed.items() if isinstance(value, int | float | str | None)}


@cache
def _unpacked(path: Path) -> list[Any]:
    things, overrides, cells, configs, dtype = torch.load(path, weights_only=False)
    torch.set_default_dtype(dtype)
    linecache.cache.update(cells)
    for module, name, value in overrides:
        setattr(importlib.import_module(module), name, value)
    for module, settings in configs.items():
        for key, value in settings.items():
            setattr(importlib.import_module(module), key, value)
    return things
