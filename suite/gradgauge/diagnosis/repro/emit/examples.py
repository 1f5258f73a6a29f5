"""A call's arguments as source, with what a compiler can see of them: strides, sharing, being no leaf."""

import enum
import keyword
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor, nn

from gradgauge.base.objects import pytree
from gradgauge.case import Inputs
from gradgauge.case.cloning import Clones, is_ordinary
from gradgauge.case.prepared import PreparedCase, named_sources
from gradgauge.diagnosis.repro.emit.spec import ArgumentSource
from gradgauge.diagnosis.repro.source.bundle import Bundle
from gradgauge.diagnosis.repro.source.literals import MOST_WRITTEN_OUT, Unwritable, literal
from gradgauge.steps.spelling import Input


def variable(label: str, taken: Collection[str]) -> str:
    name = re.sub(r"\W+", "_", label, flags=re.ASCII).strip("_")
    name = name if name[:1].isalpha() else f"x{name}"
    while name in taken or keyword.iskeyword(name):
        name += "_"
    return name


class ExampleWriter:
    """Writes one call's arguments.

    Args:
        origins: For each of the case's own argument tensors, by name, the expression that gives it.
        reach: Gives the expression for an object that the case holds.
    """

    def __init__(
        self,
        prepared: PreparedCase,
        inputs: Inputs,
        bundle: Bundle,
        taken: Collection[str],
        origins: Mapping[str, str],
        reach: Callable[[Any], str | None],
    ) -> None:
        self._prepared, self._inputs, self._bundle, self._reach = prepared, inputs, bundle, reach
        self._taken, self._origins = set(taken), origins if inputs is prepared.inputs else {}
        self._given = prepared.named_tensors(inputs)
        self._clones = Clones(self._given.values())
        self._uses = Counter(id(self._clones.origin(tensor)) for tensor in self._given.values())
        self._names: dict[int, str] = {}
        self._derived: list[str] = []

    def example(self) -> ArgumentSource:
        inputs = self._leaves()
        args = tuple(literal(argument, self._write) for argument in self._inputs.args)
        kwargs = {key: literal(value, self._write) for key, value in self._inputs.kwargs.items()}
        return ArgumentSource(tuple(inputs), args, kwargs, tuple(self._derived))

    def _fresh(self, label: str) -> str:
        self._taken.add(name := variable(label, self._taken))
        return name

    def _leaves(self) -> list[Input]:
        sources = named_sources(self._given, self._clones)
        dims = self._prepared.batch_dims()
        sharers = Counter(_memory(source) for source in sources.values())
        inputs: list[Input] = []
        blocks: dict[object, str] = {}
        for label, source in sources.items():
            data, device, made_by = source.detach(), str(source.device), None
            if sharers[memory := _memory(source)] > 1:
                if memory not in blocks:
                    blocks[memory] = self._fresh("memory")
                    whole = data.as_strided(
                        (data.untyped_storage().nbytes() // data.element_size(),), (1,), 0
                    )
                    inputs.append(Input(blocks[memory], "", whole.cpu(), device))
                made_by = f"{blocks[memory]}.as_strided({_geometry(data, data.storage_offset())}).detach()"
            elif data.numel() > MOST_WRITTEN_OUT and label in self._origins:
                made_by = f"{self._origins[label]}.detach().to({device!r}, {data.dtype}, copy=True)"
            self._names[id(source)] = name = self._fresh(label)
            inputs.append(Input(name, label, data.cpu(), device, made_by, dims.get(label)))
            for axis in sorted(getattr(source, "_dynamo_dynamic_indices", ())):
                self._derived.append(f"torch._dynamo.mark_dynamic({name}, {axis})")
        return inputs

    def _write(self, thing: Any) -> str:
        def inner(part: Any) -> str:
            return literal(part, self._write)

        if isinstance(thing, Tensor) and id(thing) not in self._prepared.stateful_arguments:
            return self._tensor(thing)
        if isinstance(thing, enum.Enum):
            return f"{self._bundle.expression(type(thing))}[{thing.name!r}]"
        holds_tensors = bool(pytree.tensors(thing)) and not isinstance(thing, Tensor | nn.Module)
        if not holds_tensors:
            if path := self._reach(thing):
                return path
            if type(thing).__module__ == "numpy" and hasattr(thing, "tolist"):
                return inner(thing.tolist())
            if not pytree.children(thing):
                raise Unwritable(f"an argument of type {type(thing).__name__} cannot be written as source")
        kind, held = self._bundle.expression(type(thing)), pytree.children(thing)
        if pytree.is_tensordict(thing):
            return f"{kind}({inner(held)}, batch_size={list(thing.batch_size)})"
        if hasattr(thing, "_fields"):
            return f"{kind}({', '.join(map(inner, thing))})"
        if isinstance(thing, Mapping | list | tuple):
            return f"{kind}({inner(held if isinstance(thing, Mapping) else list(thing))})"
        return f"instance({kind}, {inner(held)})"

    def _tensor(self, tensor: Tensor) -> str:
        origin = self._clones.origin(tensor)
        if origin is not tensor:
            base = self._tensor(origin)
            if id(tensor) not in self._names:
                geometry = _geometry(tensor, tensor.storage_offset() - origin.storage_offset())
                self._derive(tensor, "view", f"{base}.as_strided({geometry})")
            return self._names[id(tensor)]
        leaf = self._names[id(self._clones.source(tensor))]
        if tensor.is_leaf:
            return leaf
        if self._uses[id(tensor)] == 1:
            return f"{leaf}.clone()"
        if id(tensor) not in self._names:
            self._derive(tensor, f"{leaf}_copy", f"{leaf}.clone()")
        return self._names[id(tensor)]

    def _derive(self, tensor: Tensor, label: str, expression: str) -> None:
        self._names[id(tensor)] = name = self._fresh(label)
        self._derived.append(f"{name} = {expression}")


def _memory(tensor: Tensor) -> object:
    return tensor.untyped_storage().data_ptr() if is_ordinary(tensor) and tensor.numel() else id(tensor)


def _geometry(tensor: Tensor, offset: object) -> str:
    return f"{tuple(tensor.shape)}, {tensor.stride()}, {offset}"
