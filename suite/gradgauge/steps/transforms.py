"""Function transforms around a case, such as `vmap(grad(f))`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradgauge.base.objects import pytree
from gradgauge.case.model_copy import ModelCopy
from gradgauge.case.prepared import PreparedCase
from gradgauge.steps.spelling import Spelling, indented
from gradgauge.steps.standalone import transforms


@dataclass(frozen=True)
class Transform:
    """The transformed function takes the arguments' tensors, and returns derivatives by name.

    Attributes:
        name: A subclass of `Differentiated`, which takes `options`.
        around: The backend compiles the transform too. Only then do the parameters take part, since those of
            a compiled object cannot be swapped from outside.
        wrt: The arguments to differentiate for.
    """

    name: str
    around: bool
    wrt: tuple[str, ...]
    options: tuple[tuple[str, Any], ...] = ()

    def wrap(
        self, fn: Callable[..., Any], prepared: PreparedCase, model_copy: ModelCopy
    ) -> Callable[..., Any]:
        inputs = prepared.arguments_for(model_copy, prepared.inputs, Tensor.detach)
        arguments = inputs.args, dict(inputs.kwargs)

        def flat(*tensors: Tensor) -> list[Tensor]:
            args, kwargs = pytree.with_tensors(arguments, tensors)
            return pytree.tensors(fn(*args, **kwargs))

        modules = model_copy.reach().roots if self.around else {}
        names = list(prepared.named_tensors(prepared.inputs))
        return getattr(transforms, self.name)(flat, names, self.wrt, modules, **dict(self.options))

    def source(self, spelling: Spelling) -> Iterator[str]:
        yield f"def flat({spelling.names}):"
        yield from indented([*spelling.derived, f"return tensors_in(model({spelling.arguments}))"])
        modules = "modules_among(holders(model))" if self.around and spelling.holds_state else "{}"
        options = "".join(f", {key}={value!r}" for key, value in self.options)
        labels = [each.label for each in spelling.inputs]
        wrt = [name for name in self.wrt if name in labels]
        yield f"return {self.name}(flat, {labels!r}, {wrt!r}, {modules}{options})"
