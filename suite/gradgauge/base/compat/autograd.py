"""The autograd engine, its nodes and hooks, and forward mode."""

import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradgauge.base.compat.names import private

graph_is_kept: Callable[[], bool] = private("torch._C._autograd._get_current_graph_task_keep_graph")
backward_pass: Callable[[], int] = private("torch._C._current_graph_task_id")
asks_for_all_gradients: Callable[[], bool] = private("torch.autograd._is_checkpoint_valid")
after_backward: Callable[[Any], None] = private("torch.autograd.Variable._execution_engine.queue_callback")
next_autograd_node: Callable[[], int] = private("torch._C._autograd._get_sequence_nr")
_version_of = attrgetter("_version")
_forward_ad: Any = torch.autograd.forward_ad

_run_backward = private("torch.autograd.graph._engine_run_backward")
_current_node = private("torch._C._current_autograd_node")
_will_execute = private("torch._C._will_engine_execute_node")
_top_saved_tensors_hooks = private("torch._C._autograd._top_saved_tensors_default_hooks")
_pop_saved_tensors_hooks = private("torch._C._autograd._pop_saved_tensors_default_hooks")
_push_saved_tensors_hooks = private("torch._C._autograd._push_saved_tensors_default_hooks")


def caller_of_this_backward() -> int | None:
    """On a GPU's backward thread, the thread that waits for it."""
    frames = sys._current_frames().items() if backward_pass() >= 0 else ()
    waiting = [thread for thread, top in frames if top.f_code is _run_backward.__code__]
    return waiting[0] if len(waiting) == 1 and not _has_called_backward() else None


def _has_called_backward() -> bool:
    return any(frame.f_code is _run_backward.__code__ for frame, _ in traceback.walk_stack(sys._getframe()))


def in_forward_mode() -> bool:
    return _forward_ad._current_level >= 0


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(_version_of, tensors))
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def bare_apply(function: Any) -> Callable[..., Any]:
    """A custom Function's `apply`, without the Python part that only `torch.func` transforms need."""
    return super(torch.autograd.Function, function).apply


def saves_its_result(tensor: Tensor) -> bool:
    return hasattr(type(tensor.grad_fn), "_raw_saved_result")


def saved(node: Any, name: str) -> Any:
    """What an autograd node keeps for its backward, or None. torch gives a negative integer as unsigned."""

    def signed(value: Any) -> Any:
        return value - 2**64 if type(value) is int and value >= 2**63 else value

    value = getattr(node, f"_saved_{name}", None)
    return tuple(map(signed, value)) if type(value) is tuple else signed(value)


def shape_at(node: Any, output: int) -> tuple[Any, ...]:
    """That of the tensor which this edge of an autograd graph stands for."""
    return tuple(node._input_metadata[output].shape)


def dtype_at(node: Any, output: int) -> torch.dtype:
    return node._input_metadata[output].dtype


def hooks_of(result: Any) -> dict[int, Any]:
    """The table that `register_hook` adds to, which outlasts the tensor. A hook and its handle cost more."""
    if result._backward_hooks is None:
        result._backward_hooks = OrderedDict()
        result.grad_fn._register_hook_dict(result)
    return result._backward_hooks


def has_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def count_hooks(tensor: Any) -> int:
    return len(tensor._backward_hooks or ())


def requested_edges() -> set[tuple[Any, int]] | None:
    """The non-leaf tensors whose gradients the running backward pass returns. None if that is unknown.

    The engine keeps them to itself, so they are read from the call that started it, on whichever thread.
    """
    if asks_for_all_gradients():
        return set()
    start = _run_backward.__code__
    stacks = (traceback.walk_stack(top) for top in sys._current_frames().values())
    calls = [frame.f_locals["args"] for stack in stacks for frame, _ in stack if frame.f_code is start]
    if not calls or any(len(args) < 4 for args in calls):
        return None
    inputs = [x for args in calls for x in args[3] or ()]
    return {(x.grad_fn if isinstance(x, Tensor) else x.node, x.output_nr) for x in inputs}


def node_number(node: Any) -> int:
    """Larger for an autograd node that its thread made later."""
    return node._sequence_nr()


def running_autograd_node() -> int | None:
    node = _current_node()
    return None if node is None else node._sequence_nr()


def will_run(node: Any) -> bool:
    """Whether the running backward pass needs a gradient at this autograd node."""
    try:
        return _will_execute(node)
    except RuntimeError:  # how torch answers for a leaf that `autograd.grad` asks for
        return True


def is_recomputing() -> bool:
    """Whether a checkpoint that is not reentrant is repeating a forward, which gets no backward."""
    return backward_pass() != -1 and has_saved_tensors_hooks()


def has_saved_tensors_hooks() -> bool:
    return _top_saved_tensors_hooks(True) is not None


@contextmanager
def without_saved_tensors_hooks() -> Iterator[None]:
    """Such as those of a checkpoint that the caller is inside of."""
    with ExitStack() as stack:
        while hooks := _top_saved_tensors_hooks(True):
            _pop_saved_tensors_hooks()
            stack.callback(_push_saved_tensors_hooks, *hooks)
        yield
