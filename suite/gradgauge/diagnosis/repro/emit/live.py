"""The model and the arguments of an imported script, as objects."""

from collections.abc import Collection
from types import ModuleType
from typing import Any

from torch import Tensor

from gradgauge.diagnosis.repro.emit.calls import arguments, numbered
from gradgauge.diagnosis.repro.emit.spec import ReproSpec


class Live:
    HELPERS = ("state", "require_grad", "named")  # which the script must have been written with

    def __init__(self, spec: ReproSpec, module: ModuleType) -> None:
        self._spec, self._module = spec, module
        self.model = module.build()

    def arguments(
        self, index: int, wanted: Collection[str]
    ) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Tensor]]:
        """One example's args and kwargs, and every leaf by its label. Those `wanted` require grad."""
        module, examples = self._module, self._spec.examples
        inputs = [each for each in examples[index].inputs if each.label]
        tensors = getattr(module, numbered("inputs", index, len(examples)))() if inputs else ()
        leaves = {each.label: tensor for each, tensor in zip(inputs, tensors, strict=True)}
        scope = {**vars(module), "model": self.model, **{each.name: leaves[each.label] for each in inputs}}
        leaves |= module.state(self.model, self.model)
        module.require_grad(leaves, wanted)
        exec("\n".join(examples[index].derived), scope)
        args, kwargs = eval(f"(lambda *args, **kwargs: (args, kwargs))({arguments(examples[index])})", scope)
        return args, kwargs, leaves
