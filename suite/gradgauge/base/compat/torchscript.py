"""TorchScript's objects. They outlive `torch.jit.script`, since torch and older files still make them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from gradgauge.base.compat.names import is_present, private

ScriptModule = private("torch.jit.ScriptModule")
RecursiveScriptModule = private("torch.jit.RecursiveScriptModule")
CppModule = private("torch._C.ScriptModule")
ScriptFunction = private("torch._C.ScriptFunction")
ScriptMethod = private("torch._C.ScriptMethod")
function_from_graph = private("torch._C._create_function_from_graph")
load_script = private("torch.jit._serialization.load")

_module_iterators = private("torch._C._jit_debug_module_iterators")
_wrap_module = private("torch.jit._recursive.wrap_cpp_module")


def fetch_script_methods(module: Any) -> None:
    """A TorchScript module stores each method on first use, which would look like a change of state."""
    for name in module._c._method_names():
        getattr(module, name, None)


def script_attributes(module: Any) -> list[str]:
    """The attributes that a TorchScript module keeps on the C++ side."""
    return [name for name, _ in _module_iterators(module)["named_attributes"]]


@contextmanager
def script_calls_wrapped(wrap: Callable[[Any], Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for kind in filter(is_present, (ScriptFunction, ScriptMethod)):
            stack.callback(setattr, kind, "__call__", vars(kind)["__call__"])
            kind.__call__ = wrap(kind.__call__)
        yield


def module_of_method(method: Any) -> Any:
    """A Python module around the one that this TorchScript method belongs to. The two share all state."""
    return _wrap_module(method.owner)


def unoptimised_scripts() -> AbstractContextManager[object]:
    """TorchScript code runs op by op in the block."""
    return torch.jit.optimized_execution(False) if is_present(ScriptFunction) else nullcontext()
