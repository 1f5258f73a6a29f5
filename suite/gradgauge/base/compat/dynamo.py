"""`torch.compile`: its graphs, its settings, and the functions that it returns."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from gradgauge.base.compat.names import is_present, private

CaptureError: type[Exception] = private("torch._dynamo.exc.TorchDynamoException")
dynamo_callback: Callable[[], Any] = private("torch._C._dynamo.eval_frame.get_eval_frame_callback")
dynamo_config = private("torch._dynamo.config")
dynamo_counters = private("torch._dynamo.utils.counters")

# Past its limit Dynamo runs everything in eager. Each new size, mode or thawed weight counts as one.
_MOST_VARIANTS = 64

_skip_code = private("torch._dynamo.eval_frame.skip_code")
_OptimizeContext = private("torch._dynamo.eval_frame.OptimizeContext")
_eval_frame = private("torch._dynamo.eval_frame")
_utils = private("torch._dynamo.utils")
_disable_cache_limit = private("torch._dynamo.utils.disable_cache_limit")
_dispatch_modes = private("torch._C._len_torch_dispatch_stack")
_external_utils = private("torch._dynamo.external_utils")
_callback_handler = private("torch._dynamo.callback_handler")


def strict_dynamo_guards() -> AbstractContextManager[object]:
    """Up to torch 2.11 at least, a short cut past the guards on weights misses one that is thawed."""
    return dynamo_config.patch(
        recompile_limit=_MOST_VARIANTS, skip_tensor_guards_with_matching_dict_tags=False
    )


def stance_for_higher_order_ops() -> dict[tuple[Any, str], Callable[..., Any]]:
    """Stand-ins under which `torch.cond` and its kin call Dynamo, whatever the stance.

    Even in eager they need it to find the tensors that their functions close over. Each lifts Dynamo's
    limit on recompiles around that call.
    """

    @contextmanager
    def around() -> Iterator[None]:
        # Under a dispatch mode, Dynamo would skip the op's code for good.
        stance = "force_eager" if _dispatch_modes() else "default"
        with _disable_cache_limit(), torch.compiler.set_stance(stance):
            yield

    return {(_utils, "disable_cache_limit"): around} if is_present(_disable_cache_limit) else {}


def example_value(node: Node) -> Any:
    """The fake value that Dynamo saw, as it was at the end of the graph."""
    return node.meta.get("example_value")


def is_weight(node: Node) -> bool:
    """Whether this input of a Dynamo graph is a parameter or a buffer."""
    named = any(part in node.name for part in ("_parameters_", "_buffers_"))
    return node.op == "placeholder" and (named or isinstance(example_value(node), torch.nn.Parameter))


def graphs_compiled() -> int:
    stats = dynamo_counters.get("stats")
    return stats["unique_graphs"] if stats else 0


def skip_frames_of(function: Any) -> None:
    """Dynamo will not compile this function by itself, though it may compile those that it calls."""
    _skip_code(function.__code__)


def is_compiled(function: Any) -> bool:
    own = vars(function)
    return "get_compiler_config" in own and not own.get("_torchdynamo_disable")


def is_compile_wrapper(thing: Any) -> bool:
    """Whether `torch.compile` returned this very function, and not one that it wraps."""
    if not (inspect.isfunction(thing) and is_compiled(thing)):
        return False
    return vars(thing).get("_torchdynamo_wrapper_id", id(thing)) == id(thing)


def stand_in_for_compiled(wrapper: Any) -> None:
    """Let a second `torch.compile` see through a wrapper around a compiled function, as through its own."""
    wrapper._torchdynamo_wrapper_id = id(wrapper)


def context_and_function(compiled: Any) -> tuple[Any, Any]:
    """What applies the same `torch.compile` to another function, and the function that it was applied to."""
    own = inspect.unwrap(compiled, stop=lambda each: "callback" in each.__code__.co_freevars)
    cells = dict(zip(own.__code__.co_freevars, own.__closure__, strict=True))
    return cells["self"].cell_contents, cells["fn"].cell_contents


def compile_alike(module: torch.nn.Module, duplicate: torch.nn.Module) -> None:
    """`deepcopy` forgets `Module.compile`. Repeat it on the copy, with the same backend and options."""
    if duplicate is not module and (compiled := vars(module).get("_compiled_call_impl")):
        duplicate._compiled_call_impl = context_and_function(compiled)[0](duplicate._call_impl)


def compiled_target(fn: Any) -> Any:
    """The user's own module or function, where Dynamo has compiled a call of it."""
    if getattr(fn, "__globals__", None) is vars(_external_utils):
        fn = fn.__wrapped__
    calls_module = inspect.ismethod(fn) and fn.__name__ in ("_wrapped_call_impl", "_call_impl")
    return fn.__self__ if calls_module else fn


def compile_arguments(context: Any) -> tuple[str, dict[str, Any]]:
    """The name of the backend that `torch.compile` was given, and its plain options."""
    backend = context.callback
    while inner := getattr(backend, "_torchdynamo_orig_backend", None) or getattr(
        backend, "_torchdynamo_orig_callable", None
    ):
        backend = inner
    settings = getattr(backend, "config", {}).items()
    plain = {key: value for key, value in settings if isinstance(value, int | float | str)}
    options = {"dynamic": context._dynamic, "options": plain or None}
    name = getattr(backend, "compiler_name", None) or getattr(backend, "__name__", type(backend).__name__)
    return name, {key: value for key, value in options.items() if value is not None}


def on_torch_compile(change: Callable[[Any], Any]) -> None:
    """Pass on each function that `torch.compile` makes from now on, as it does for a module's call too.

    Those that torch makes for itself, as in `torch.cond` and `torch.export`, are left alone.
    """
    plain = _OptimizeContext.__call__

    def call(context: Any, fn: Any) -> Any:
        compiled = plain(context, fn)
        if context.export or not is_compile_wrapper(compiled):
            return compiled
        target = compiled_target(context_and_function(compiled)[1])
        code = getattr(target, "__code__", None)
        is_torchs = code and code.co_filename.startswith(
            str(Path(torch.__file__).parent / "_higher_order_ops")
        )
        return (
            compiled
            if is_torchs or getattr(code, "co_name", "").endswith("_hop_wrapper")
            else change(compiled)
        )

    _OptimizeContext.__call__ = call


def on_compile_start(callback: Callable[..., None]) -> None:
    """Cheap enough for every call, which it must be, since `torch.compiler.reset` forgets it."""
    if callback not in (callbacks := _callback_handler.start_callbacks):
        callbacks.append(callback)


def is_compiling_first_frame() -> bool:
    """In such a callback: whether nothing but Dynamo has run since the compiled function was called."""
    dynamos = ("callback.py", "contextlib.py", "convert_frame.py", "_utils_internal.py", "eval_frame.py")
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        code = frame.f_code
        if frame.f_globals is vars(_eval_frame) and "callback" in code.co_freevars:
            return True
        if not (code.co_filename.endswith(dynamos) or code.co_name in ("_wrapped_call_impl", "_call_impl")):
            return False
    return False
