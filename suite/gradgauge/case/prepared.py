"""A case made ready for probing: placed on its device, with a name for each tensor."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.base import compat
from gradgauge.base.objects import pytree
from gradgauge.base.objects.introspection import positional_names
from gradgauge.base.objects.pytree import is_inexact
from gradgauge.base.objects.reach import reach, unused_name
from gradgauge.base.util import names
from gradgauge.case import Case, Inputs
from gradgauge.case.cloning import Clones, Convert
from gradgauge.case.model_copy import ModelCopy, copy_or_share
from gradgauge.errors import UsageError


@dataclass(frozen=True)
class PreparedCase:
    """The case as the user gave it. `original` is only ever copied, never called.

    Attributes:
        stateful_arguments: For each of the model copies' stateful arguments, by `id`, its name.
        leaves: Every floating-point argument and parameter, and whether it requires grad as given.
        arguments: Those of `leaves` that are arguments.
        chosen: Those of `leaves` that `Case.wrt` picks, or None for all.
        training: Each module's mode as given.
        has_unjudged_leaf: Autograd reaches a leaf that differs between copies and cannot be named.
    """

    case: Case
    original: ModelCopy
    inputs: Inputs
    more_inputs: tuple[Inputs, ...]
    device: torch.device
    positional: tuple[str, ...]
    stateful_arguments: dict[int, str]
    leaves: dict[str, bool]
    arguments: tuple[str, ...]
    chosen: frozenset[str] | None
    training: dict[str, bool]
    has_unjudged_leaf: bool = False

    @property
    def targets(self) -> list[str]:
        """The tensors whose gradients are taken."""
        return [name for name, wanted in self.leaves.items() if wanted and self.is_chosen(name)]

    def is_chosen(self, name: str) -> bool:
        return self.chosen is None or name in self.chosen

    def named_tensors(self, inputs: Inputs) -> dict[str, Tensor]:
        """The argument tensors, but for those that are the callable's own."""
        return {
            name: tensor
            for name, tensor in _argument_tensors(self.positional, inputs)
            if id(tensor) not in self.stateful_arguments
        }

    def batch_dims(self) -> dict[str, int]:
        """`Case.batch_dims`, for each argument tensor that has one."""
        tensors, dims = self.named_tensors(self.inputs), self.case.batch_dims
        if isinstance(dims, int):
            return {name: dims for name, tensor in tensors.items() if -tensor.dim() <= dims < tensor.dim()}
        return {name: dim for wanted, dim in (dims or {}).items() for name in select(wanted, tensors)}

    def arguments_for(self, model_copy: ModelCopy, inputs: Inputs, derive: Convert) -> Inputs:
        """Arguments that belong to one call alone."""

        def own(thing: Any) -> Any:
            if id(thing) in self.stateful_arguments:
                return model_copy.stateful_arguments[self.stateful_arguments[id(thing)]]
            if isinstance(thing, Tensor):
                return derive(thing)
            return thing

        def copied(argument: Any) -> Any:
            leaves = (leaf for _, leaf in pytree.named_leaves(argument, ""))
            if any(isinstance(leaf, Tensor) or id(leaf) in self.stateful_arguments for leaf in leaves):
                return pytree.map_leaves(own, argument)
            return copy_or_share(argument)

        kwargs = {key: copied(value) for key, value in inputs.kwargs.items()}
        return Inputs(tuple(map(copied, inputs.args)), kwargs)


def prepare(case: Case, device: torch.device | None = None, dtype: torch.dtype | None = None) -> PreparedCase:
    """Without a device, the case stays where it is. The user's objects are left untouched."""
    compat.require("check")

    def place(tensor: Tensor) -> Tensor:
        return tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)

    positional = positional_names(case.fn)
    own = {id(tensor) for tensor in reach(case.fn).tensors.values()}
    stateful_arguments = {
        name: thing
        for root, argument in named_arguments(positional, case.inputs)
        for name, thing in pytree.named_leaves(argument, root)
        if isinstance(thing, nn.Module) or id(thing) in own or (callable(thing) and reach(thing).tensors)
    }
    argument_names = {id(thing): name for name, thing in stateful_arguments.items()}
    original = ModelCopy(case.fn, case.loss, stateful_arguments, reference=case.reference)
    if device or dtype:
        original = original.copy(place)
    with original.installed():
        found = replace(original, reference=None).reach()

    def placed(inputs: Inputs) -> Inputs:
        derive = Clones(pytree.tensors(inputs), place).deriver()
        return pytree.map_tensors(
            lambda tensor: tensor if id(tensor) in argument_names else derive(tensor), inputs
        )

    inputs = placed(case.inputs)
    given = {name: t for name, t in _argument_tensors(positional, inputs) if id(t) not in argument_names}
    sources = named_sources(given, Clones(given.values()))
    arguments = {name: source.requires_grad for name, source in sources.items() if is_inexact(source)}
    state = {
        state_name(name, given): tensor.requires_grad
        for name, tensor in found.tensors.items()
        if tensor.requires_grad or (isinstance(tensor, nn.Parameter) and is_inexact(tensor))
    }
    leaves, chosen = {**arguments, **state}, None
    if case.wrt is not None:
        chosen = frozenset(name for wanted in case.wrt for name in select(wanted, leaves))
        # An argument keeps its flag, since the forward may itself differentiate with respect to it.
        leaves = {name: name in chosen or arguments.get(name, False) for name in leaves}
    devices = [tensor.device for tensor in (*given.values(), *found.tensors.values())]
    return PreparedCase(
        case=case,
        original=original,
        inputs=inputs,
        more_inputs=tuple(map(placed, case.more_inputs)),
        device=next((where for where in devices if where.type != "cpu"), torch.device("cpu")),
        positional=positional,
        stateful_arguments=argument_names,
        leaves=leaves,
        arguments=tuple(arguments),
        chosen=chosen,
        training={
            name: module.training for name, module in found.modules.items() if hasattr(module, "training")
        },
    )


def state_name(name: str, arguments: dict[str, Tensor]) -> str:
    return f"self.{name}" if name in arguments else name


def named_sources(given: dict[str, Tensor], clones: Clones) -> dict[str, Tensor]:
    """The leaves behind these arguments, each once, under the name of an argument that it feeds."""
    sources: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in sorted(given.items(), key=lambda entry: clones.origin(entry[1]) is not entry[1]):
        source = clones.source(tensor)
        sources.setdefault(id(source), (name if clones.origin(tensor) is tensor else f"{name}._base", source))
    return dict(sources.values())


def select(wanted: str, known: Iterable[str]) -> list[str]:
    """The tensors that a name means: itself, what it contains, or the entries under that dict key."""
    known = list(known)
    matches = [name for name in known if name == wanted or name.startswith((f"{wanted}.", f"{wanted}["))]
    matches = matches or [name for name in known if f"[{wanted!r}]" in name or name.endswith(f".{wanted}")]
    if not known:
        raise UsageError(f"The case has no tensor that {wanted!r} could name. Pass tensors as its arguments.")
    return matches or [names.resolve("tensor", wanted, known)]


def named_arguments(positional: tuple[str, ...], inputs: Inputs) -> Iterator[tuple[str, Any]]:
    for index, argument in enumerate(inputs.args):
        yield positional[index] if index < len(positional) else f"args[{index}]", argument
    yield from inputs.kwargs.items()


def _argument_tensors(positional: tuple[str, ...], inputs: Inputs) -> Iterable[tuple[str, Tensor]]:
    found: dict[str, Tensor] = {}
    for root, argument in named_arguments(positional, inputs):
        for name, leaf in pytree.named_leaves(argument, root):
            if isinstance(leaf, Tensor):
                found[unused_name(name, found)] = leaf
    return found.items()
