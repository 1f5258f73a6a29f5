"""The variables that a function or a class can read besides its arguments."""

import enum
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from gradgauge.base.compat import ScriptFunction
from gradgauge.base.objects.holders import ClassFields, Fields
from gradgauge.base.objects.introspection import mentioned_names
from gradgauge.errors import is_user_file

_SETTLED = {"torch", "numpy", "sympy", *sys.stdlib_module_names} - {"__main__", "test"}
_SETTINGS = (bool, int, float, str, type(None), enum.Enum, Tensor, ScriptFunction)
_BOOKKEEPING = ("__init__", "_abc_impl")

_settled_modules: set[types.ModuleType] = set()


def is_users(code: Any) -> bool:
    """Whether a function, class, module or module's globals belongs to the user, and not to a library."""
    if isinstance(code, types.FunctionType):
        return is_user_file(code.__code__.co_filename)
    module = sys.modules.get(code.__module__) if isinstance(code, type) else code
    scope = module if isinstance(module, dict) else getattr(module, "__dict__", {})
    file = scope.get("__file__")
    return is_user_file(file) if file else scope.get("__name__", "").partition(".")[0] not in _SETTLED


def is_settled(name: str | None) -> bool:
    """Whether a module is Python's or PyTorch's own, whose variables no user turns."""
    return (name or "").partition(".")[0] in _SETTLED and not is_users(sys.modules.get(name or ""))


def unsettled_modules(things: Iterable[Any]) -> list[types.ModuleType]:
    """Thousands of modules are settled, so those are remembered."""
    others = [x for x in things if type(x) is types.ModuleType and x not in _settled_modules]
    _settled_modules.update(x for x in others if is_settled(vars(x).get("__name__")))
    return [x for x in others if x not in _settled_modules]


def is_setting(value: Any) -> bool:
    return isinstance(value, _SETTINGS)


def of_function(function: types.FunctionType) -> Iterator[Any]:
    """A user's function may read any global that it names; a library's is watched for settings."""
    code, scope = function.__code__, function.__globals__
    for cell in function.__closure__ or ():
        yield Fields(cell, ("cell_contents",))
    if not is_user_file(code.co_filename):
        if not is_settled(scope.get("__name__")):
            yield Fields(
                scope, [n for n in mentioned_names(code, "GLOBAL") if isinstance(scope.get(n, ()), _SETTINGS)]
            )
        return
    yield Fields(function, ("__code__", "__defaults__", "__kwdefaults__"))
    yield vars(function)
    yield Fields(scope, mentioned_names(code, "GLOBAL"))
    mentioned = mentioned_names(code)
    if "environ" in mentioned or "getenv" in mentioned:
        yield vars(os.environ)["_data"]
    modules = [scope.get(name) for name in mentioned_names(code, "GLOBAL")]
    modules += [sys.modules.get(name) for name in mentioned_names(code, "IMPORT_NAME")]
    for module in modules:  # grows, to follow `package.module.setting`
        if isinstance(module, types.ModuleType) and not is_settled(module.__name__):
            held = {name: vars(module)[name] for name in mentioned if name in vars(module)}
            modules += [v for v in held.values() if isinstance(v, types.ModuleType) and v not in modules]
            yield Fields(vars(module), list(held))


def of_module(module: types.ModuleType) -> Iterator[Any]:
    """For a Python module that is held as data, so that no code says which of its names matter."""
    if is_users(module):
        yield Fields(vars(module), [name for name in vars(module) if not name.startswith("__")])


def of_class(kind: type, all_methods: bool = False) -> Iterator[Any]:
    """Of a library's module class, only the settings and `forward` count, unless `all_methods` is given."""
    if is_settled(kind.__module__):
        return
    stored = vars(kind)
    if is_users(kind) and issubclass(kind, enum.Enum):
        yield ClassFields(kind, [name for name in stored if name[0] != "_" and name not in kind.__members__])
    elif is_users(kind):
        names = [name for name in stored if name not in _BOOKKEEPING]
        dunders = {n for n in names if n.startswith("__") and not isinstance(stored[n], types.FunctionType)}
        yield ClassFields(kind, [name for name in names if name not in dunders])
    elif issubclass(kind, nn.Module):
        settings = [
            n for n, value in stored.items() if isinstance(value, _SETTINGS) and not n.startswith("_")
        ]
        methods = [n for n, value in stored.items() if isinstance(value, types.FunctionType | staticmethod)]
        yield ClassFields(kind, [*(methods if all_methods else ["forward"]), *settings])


def is_worth_following(kind: type) -> bool:
    return not is_settled(kind.__module__)


def imports_users_module(code: types.CodeType) -> bool:
    return any(
        is_users(sys.modules[name]) for name in mentioned_names(code, "IMPORT_NAME") if name in sys.modules
    )
