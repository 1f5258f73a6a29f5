"""A submodule as a case of its own."""

from collections.abc import Callable
from typing import Any

import torch


class SubmoduleReached(BaseException):
    """No `Exception`, so that the model's own handlers let it pass."""


def submodule_case(case: Any, find: Callable[[Any], torch.nn.Module]) -> tuple[Any, ...]:
    """The module that `find` picks from the case's callable, with the arguments of its first call."""
    parts: Any = (case.fn, case.args, case.kwargs) if hasattr(case, "fn") else (*case, None)
    fn, args, kwargs = parts[:3]

    def stop(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        raise SubmoduleReached(module, args, kwargs)

    try:
        with find(fn).register_forward_pre_hook(stop, prepend=True, with_kwargs=True):
            fn(*(args if type(args) in (tuple, list) else (args,)), **(kwargs or {}))
    except SubmoduleReached as reached:
        return reached.args
    raise LookupError("the model did not call this submodule")
