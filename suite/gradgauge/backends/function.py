"""Any compile function of the user's own. It offers no evidence, so it is judged on values."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from gradgauge.backends.base import Backend, Compiled, copy_modes
from gradgauge.backends.dynamo import forget_compiled_frames, refusal_to_retain
from gradgauge.backends.recipe import Recipe, keywords


class CompileFunction(Backend):
    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._function, self._options = function, options

    def compile(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Compiled:
        forget_compiled_frames()  # many such functions call torch.compile
        made = self._function(fn, **self._options)
        if isinstance(made, Compiled):
            return made
        if not callable(made):
            raise TypeError(f"the compile function returned {type(made).__name__}, not a callable")
        return _Opaque(made, fn)

    def recipe(self) -> Recipe:
        call = f"function(model{keywords(**self._options)})"
        return Recipe("the compile function, whose stages are unknown", call, function=self._function)

    def excuse(self, error: Exception) -> str | None:
        return refusal_to_retain(error)


class _Opaque(Compiled):
    def __init__(self, made: Callable[..., Any], original: Callable[..., Any]) -> None:
        super().__init__(made, made if isinstance(made, torch.nn.Module) else None)
        self._original = original

    def follow_mode(self) -> None:
        if self.module is not None and isinstance(self._original, torch.nn.Module):
            copy_modes(self._original, self.module)
