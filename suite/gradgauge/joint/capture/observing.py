"""What the function really runs and reads, seen through Python's profiling hook during the eager run.

The object walk follows references. It cannot find a custom op's backward, a library's helper, or an
attribute of a module that is looked up by a computed name.
"""

import sys
import threading
import traceback
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from gradgauge.base import compat
from gradgauge.base.objects import scopes, threads
from gradgauge.base.objects.extensions import extension_of, within_reach
from gradgauge.base.objects.introspection import functions_of, mentioned_names, nested_codes, reads_a_class
from gradgauge.base.objects.snapshot import Snapshot
from gradgauge.base.objects.twins import Twins, original_scope
from gradgauge.errors import is_user_file
from gradgauge.joint.call import CallInputs
from gradgauge.joint.capture import outside
from gradgauge.joint.capture.caches import Filling
from gradgauge.joint.capture.sealed import SealedUses
from gradgauge.joint.capture.torchscript import custom_ops
from gradgauge.joint.guards.ambient import ENVIRONMENT_LOOKUP, Ambient, bindings
from gradgauge.joint.ir.lines import COMPILER_FOLDERS, SUBSTITUTE, Refusal, SourceLine, Stopped, refusal
from gradgauge.joint.record.conversions import Scope
from gradgauge.joint.record.interception import PASSING_ON

_TORCH = Path(torch.__file__).parent
_OP_CALLS = (str(_TORCH / "_ops.py"), str(_TORCH / "_library"))
_OP_AUTOGRAD = str(_TORCH / "_library" / "autograd.py")
_LAYERS = str(_TORCH / "nn" / "modules")
# These decide no result. The last runs only because of the trace's own function mode.
_UNWATCHED = ("warnings", "logging", "linecache", "traceback", "importlib", "torch.overrides")
_OWN_OPS = ("aten", "prim", "prims", "profiler", "torchvision")
_COMPLIANT = torch.Tag.pt2_compliant_tag
_MOST_SETTINGS = 64


@cache
def _is_model_code(file: str, module: str | None) -> bool:
    is_ours = file.startswith((*COMPILER_FOLDERS, "<eval_with_key"))
    is_ours |= file == "<string>" and (module or "").startswith("gradgauge.")  # a dataclass's methods
    return not (is_ours or scopes.is_settled(module))


def _runs_model_code(frame: Any) -> bool:
    return frame is not None and _is_model_code(frame.f_code.co_filename, frame.f_globals.get("__name__"))


def _is_in_a_kernel(frame: Any) -> bool:
    """A custom op's kernel runs on every call, so what it reads needs no guard."""
    while frame and not frame.f_code.co_filename.startswith(_OP_CALLS):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename != _OP_AUTOGRAD


def _model_caller(frames: Iterable[Any]) -> Any:
    """Python's and PyTorch's code runs for whoever has called it. None if that is not the model."""
    callers = (x for x in frames if _runs_model_code(x) or x.f_code.co_filename.startswith(COMPILER_FOLDERS))
    return caller if _runs_model_code(caller := next(callers, None)) and not _is_in_a_kernel(caller) else None


def _is_settled(frame: Any) -> bool:
    name = frame.f_globals.get("__name__")
    return scopes.is_settled(name) and not name.startswith(_UNWATCHED)


def _runs_for_the_model(frame: Any) -> bool:
    """Whether Python's or PyTorch's code was called by the model, and not for gradgauge's own work."""
    for caller, _ in traceback.walk_stack(frame.f_back):
        if caller.f_code.co_filename == SUBSTITUTE:  # the compiled function is itself such code
            return frame.f_code.co_name not in ("__enter__", "__exit__")
        passes_on = caller.f_code in PASSING_ON or caller.f_code.co_filename == threads.__file__
        is_handing_over = frame.f_code in PASSING_ON and caller.f_globals is vars(torch.overrides)
        if not (_is_settled(caller) or passes_on or is_handing_over):
            return _runs_model_code(caller) and not _is_in_a_kernel(caller)
        frame = caller
    return False


def _only_fills_a_tuple(frame: Any) -> bool:
    """A named tuple's constructor has no file, so it passes for the user's. It reads only its defaults."""
    is_constructor = frame.f_globals.get("__name__", "").startswith("namedtuple_")
    return is_constructor and all(x is None for x in frame.f_locals["_cls"]._field_defaults.values())


def _line_of(frame: Any) -> SourceLine:
    return SourceLine(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def _set_class(things: Iterable[Any], kind: type) -> None:
    for thing in things:
        thing.__class__ = kind


def unguardable(use: str, name: str, line: SourceLine | None) -> Refusal:
    remedy = f"Pass the value as an argument, or give assume_constant=[{name!r}] if it never changes"
    return refusal(f"it {use}, which no guard can watch", remedy, line)


def _is_setting(value: Any) -> bool:
    """A library's variable is guarded if it is a plain value, or a small record of such."""
    if scopes.is_setting(value):
        return True
    if callable(value) or isinstance(value, types.ModuleType):
        return False
    held = value if type(value) in (dict, list) else getattr(value, "__dict__", None)
    if isinstance(held, dict) and not all(type(key) in (str, int) for key in held):
        return False  # a memo, such as one by type, which tracing itself would fill
    parts = list(held.values() if isinstance(held, dict) else held or ())
    return 0 < len(parts) <= _MOST_SETTINGS and all(map(scopes.is_setting, parts))


class Observer:
    """Gathers, over all the traces of one function, what to guard besides what the walk finds.

    Attributes:
        functions: The user's functions that ran and that the walk does not reach.
        variables: For each module's globals, by id, the names in them that were read.
        in_backward: The code that the last backward ran, with the values that it was given.
        ambient: The libraries' functions, torch's switches and the environment variables that were used.
    """

    def __init__(self, assumed_constant: Collection[str], allowed: Mapping[int, Any]) -> None:
        """`allowed` has the unguarded objects that those names have let through so far."""
        self._assumed_constant, self._allowed = assumed_constant, allowed
        self._named_extensions: dict[types.CodeType, set[str]] = {}
        self._twins: Twins | None = None
        self._pass = -1
        self._has_a_slice = False
        self._constant_lines: set[SourceLine] = set()
        self._library_reads: dict[SourceLine, bool] = {}  # and whether an earlier run made it
        self.functions: list[types.FunctionType] = []
        self.variables: dict[int, tuple[dict[str, Any], dict[str, None]]] = {}
        self.in_backward: list[tuple[types.CodeType, dict[str, Any], list[Any]]] = []
        self.ambient = Ambient()
        self.asks_for_grad_mode = self.asks_for_inference_mode = False
        self._codes: dict[types.CodeType, dict[str, Any]] = {}
        self._layers: dict[types.CodeType, dict[str, Any]] = {}
        self._sought: set[types.CodeType] = set()
        self._attributes: dict[tuple[int, str], dict[str, Any]] = {}
        self._filling: Filling | None = None

    @contextmanager
    def listening(self, call: CallInputs) -> Iterator[None]:
        self._twins, self._pass = call.twins, compat.backward_pass()
        originals = call.twins.originals if call.twins else {}
        arrays = [originals.get(id(x), x) for x in call.arrays]
        self._has_a_slice = any(x.nbytes < getattr(x.base, "nbytes", 0) for x in arrays)
        modules = scopes.unsettled_modules([*call.state.objects, *sys.modules.values()])
        entered = {*map(id, call.holders)}
        with compat.no_function_modes():
            self._filling = Filling(call.state)
        with ExitStack() as stack:
            stack.enter_context(threads.not_collecting())  # a collection runs code that is not the function's
            stack.callback(setattr, self, "_filling", None)
            stack.callback(self._filling.undo_writes)
            stack.callback(setattr, self, "_twins", None)
            stack.callback(_set_class, modules, types.ModuleType)
            _set_class(modules, self._reporting_module())
            stack.enter_context(compat.script_calls_wrapped(partial(self._noting_ops, threading.get_ident())))
            stack.enter_context(
                SealedUses(self.ambient, entered, _model_caller, self._note_unguardable).noted()
            )
            previous = sys.getprofile()
            if previous is None or callable(previous):  # cProfile's cannot be put back from Python
                stack.callback(sys.setprofile, previous)
                sys.setprofile(self._note)
            yield

    def _reporting_module(self) -> Any:
        thread = threading.get_ident()

        def read(module: Any, name: str) -> Any:
            scope, caller = types.ModuleType.__getattribute__(module, "__dict__"), sys._getframe(1)
            if threading.get_ident() == thread and _runs_model_code(caller) and not _is_in_a_kernel(caller):
                for key in list(scope) if name == "__dict__" else [name]:
                    self._attributes[id(original_scope(scope)), key] = original_scope(scope)
                for package in within_reach([scope.get(name)], ()):
                    self._note_extension(package, caller)
            return types.ModuleType.__getattribute__(module, name)

        return type("module", (types.ModuleType,), {"__getattribute__": read, "__slots__": ()})

    def _note(self, frame: Any, event: str, called: Any) -> None:
        code = frame.f_code
        if event == "call" and _runs_model_code(frame):
            self._note_model_code(frame)
        if self._filling and code in self._filling.codes and event in ("call", "return"):
            self._filling.note(event, called, _line_of(frame))
        if event == "c_call":
            self._note_outside(outside.name_of(called), frame)
            if asked := outside.system_call(called, frame, _runs_model_code):
                self._note_unguardable(f"calls {asked[0]}()", *asked)
            if (package := extension_of(called)) and _runs_model_code(frame):
                self._note_extension(package, frame)
            self.ambient.note_builtin(called, frame)
            if called is torch.is_grad_enabled and _runs_model_code(frame):
                self.asks_for_grad_mode = True
            if called is torch.is_inference_mode_enabled and _runs_model_code(frame):
                self.asks_for_inference_mode = True
        elif event == "call" and code.co_filename == _OP_CALLS[0] and code.co_name == "__call__":
            if isinstance(op := frame.f_locals.get("self"), compat.OPERATORS):
                self._note_op(op, frame.f_back)
        elif event == "call" and code not in self._codes:
            if code is ENVIRONMENT_LOOKUP:
                self.ambient.note_variable(frame)
            elif code.co_filename.startswith(_LAYERS):
                self._layers[code] = frame.f_globals
                self.ambient.note_settled_call(frame, by_the_model=False)
            elif not _runs_model_code(frame):
                self._note_outside(code.co_name, frame.f_back)
                if _is_settled(frame) and _runs_for_the_model(frame):
                    self.ambient.note_settled_call(frame, _runs_model_code(frame.f_back))
            elif code.co_name != "<module>" and not (_is_in_a_kernel(frame) or _only_fills_a_tuple(frame)):
                self._codes[code] = original_scope(frame.f_globals)
                self.ambient.note_code(frame)

    def _note_model_code(self, frame: Any) -> None:
        if "next_functions" in frame.f_code.co_names and not _is_in_a_kernel(frame):
            cause = "it walks the autograd graph, whose nodes outside the call no guard holds"
            raise Stopped(refusal(cause, "Do that outside", _line_of(frame)))
        if self._has_a_slice and "base" in frame.f_code.co_names:
            self._note_unguardable("may read the base of a NumPy array's slice", "base", frame)
        if self._twins and self._twins.is_bypassed_by(frame) and not _is_in_a_kernel(frame):
            cause = "another thread is running, and this function's state cannot be kept from it"
            raise Stopped(refusal(cause, "Make the first call before other threads start", _line_of(frame)))
        # A checkpoint's second forward is meant to repeat its first.
        if compat.backward_pass() != self._pass and not (compat.is_recomputing() or _is_in_a_kernel(frame)):
            self.in_backward.append((frame.f_code, frame.f_globals, list(frame.f_locals.values())))
        # The user's own code meets stand-ins for what is compiled. A library's is judged by what it names.
        if is_user_file((code := frame.f_code).co_filename):
            return
        if code not in self._named_extensions:
            named = [scope[name] for scope, name in bindings(code, frame.f_globals)]
            self._named_extensions[code] = within_reach([*named, *frame.f_locals.values()], code.co_names)
        for package in self._named_extensions[code]:
            self._note_extension(package, frame)

    def _note_outside(self, name: str, frame: Any) -> None:
        if name in outside.NAMED_FOR_USERS and _runs_model_code(frame):
            is_users = is_user_file(frame.f_code.co_filename)
            if is_users or name in outside.NAMED:
                self._note_unguardable(f"calls {name}()", name, frame)

    def _note_extension(self, package: str, frame: Any) -> None:
        if package not in map(extension_of, self._allowed.values()):
            self._note_unguardable(f"runs compiled code of {package}", package, frame)

    def _note_op(self, op: Any, frame: Any) -> None:
        """A kernel runs on every call. What lies above autograd runs only now, and may read anything."""
        for each in [op] if isinstance(op, compat.OpOverload) else [getattr(op, x) for x in op.overloads()]:
            is_vouched_for = each.namespace in (*_OWN_OPS, *self._assumed_constant) or _COMPLIANT in each.tags
            if not is_vouched_for and compat.runs_cpp_above_autograd(each) and not _is_in_a_kernel(frame):
                raise Stopped(unguardable(f"runs the C++ code of {each.name()}", each.namespace, None))

    def _noting_ops(self, thread: int, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(script: Any, *args: Any, **kwargs: Any) -> Any:
            for op in custom_ops(script) if threading.get_ident() == thread else ():
                self._note_op(op, sys._getframe(1))
            return original(script, *args, **kwargs)

        return call

    def _note_unguardable(self, use: str, name: str, frame: Any) -> None:
        """A library may read a file once, to fill a cache, so its read counts only if it is repeated."""
        if _is_in_a_kernel(frame) or (line := _line_of(frame)) in self._constant_lines:
            return
        if is_user_file(line.file) or self._library_reads.setdefault(line, False):
            if name not in self._assumed_constant:
                raise Stopped(unguardable(use, name, line))
            self._constant_lines.add(line)

    def scopes(self) -> list[Scope]:
        """The globals of the code that ran, and the names that it looks up there."""
        ran = [(scope, mentioned_names(code, "GLOBAL")) for code, scope in self._codes.items()]
        return ran + [(scope, {"float"} & set(code.co_names)) for code, scope in self._layers.items()]

    def asks_for_identity(self) -> bool:
        """Whether the user's code that ran uses `type` or `id`."""
        users = [code for code in self._codes if is_user_file(code.co_filename)]
        return any({"type", "id"}.intersection(mentioned_names(code, "GLOBAL")) for code in users)

    def asks_for_class(self) -> bool:
        """Whether it has a class pattern or reads `__class__`, for which there are no stand-ins."""
        return any(reads_a_class(code) for code in self._codes if is_user_file(code.co_filename))

    def learn(self, *walked: Snapshot) -> bool:
        """Add what ran or was read outside these snapshots. False if there was nothing."""
        before = self._count()
        self._library_reads = dict.fromkeys(self._library_reads, True)
        reached = [x.__code__ for found in walked for x in found.objects if type(x) is types.FunctionType]
        known = {inner for code in reached for inner in nested_codes(code)} | self._sought
        known |= {inner for code in self._codes for inner in nested_codes(code) if inner is not code}
        missed = [code for code in self._codes if code not in known and is_user_file(code.co_filename)]
        self._sought.update(missed)
        self.functions += functions_of(missed) if missed else []
        guarded = {place for found in walked for place in found.variables()}
        for code, scope in self._codes.items():
            if not is_user_file(code.co_filename):
                self._add_library_reads(code, scope, guarded)
        for (_, name), scope in self._attributes.items():
            if not name.startswith("__") and (scopes.is_users(scope) or _is_setting(scope.get(name))):
                self._add(scope, name, guarded)
        return self._count() != before

    def _add_library_reads(self, code: types.CodeType, scope: dict[str, Any], guarded: set[Any]) -> None:
        names, modules = mentioned_names(code), [scope]
        for module in modules:  # grows, to follow `package.module.setting`
            for name in mentioned_names(code, "GLOBAL") if module is scope else names:
                value = module.get(name, len)
                if not isinstance(value, types.ModuleType):
                    if not name.startswith("__") and _is_setting(value):
                        self._add(module, name, guarded)
                    elif not (name.startswith("__") or callable(value) or name in self._assumed_constant):
                        self.ambient.note_table(module, name)
                elif not scopes.is_settled(value.__name__) and all(vars(value) is not x for x in modules):
                    modules.append(vars(value))

    def _add(self, scope: dict[str, Any], name: str, guarded: set[Any]) -> None:
        if (id(scope), name) not in guarded and not isinstance(scope.get(name), types.ModuleType):
            self.variables.setdefault(id(scope), (scope, {}))[1][name] = None

    def _count(self) -> int:
        return (
            len(self.functions)
            + sum(self._library_reads.values())
            + sum(len(names) for _, names in self.variables.values())
        )

    def extend(self, state: Snapshot) -> None:
        for function in self.functions:
            state.add(function, function.__name__)
        for scope, names in self.variables.values():
            state.add_variables(scope, list(names))
