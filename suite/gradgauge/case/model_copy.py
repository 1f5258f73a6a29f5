"""A copy of a case's callable that shares no state with any other copy."""

import copy
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.base import compat
from gradgauge.base.objects import threads
from gradgauge.base.objects.holders import Fields
from gradgauge.base.objects.reach import Reach, reach
from gradgauge.base.objects.snapshot import Snapshot
from gradgauge.base.objects.twins import Twins
from gradgauge.base.objects.walk import Edge
from gradgauge.case.cloning import Clones, Convert, are_equal, is_alike, overlapped_names


@dataclass
class ModelCopy:
    """The callable, with its own value for each closure variable and global that it uses.

    Functions themselves are not copied, because compilers need their source and their identity.

    Attributes:
        stateful_arguments: Modules among the arguments, and arguments that are also the callable's state.
        bindings: This copy's value for each closure variable, global, default and class attribute.
        hidden: Leaves that autograd reaches and the walk does not. Copies share such a tensor, and each
            binds its own data and `.grad` to it.
        ranks: By `id`, the place that each member of a set had in the original.
        uncopied: Objects that refuse to be copied. They are the user's own, so the walk stays out of them.
        attributes: Those of classes, where other threads must not see this copy's.
        bases: Those of the views that it holds. A view stays one when its weight is replaced.
    """

    fn: Callable[..., Any]
    loss: Callable[[Any], Any] | None
    stateful_arguments: dict[str, Any]
    bindings: list[tuple[Edge, Any]] = field(default_factory=list)
    hidden: dict[str, Tensor] = field(default_factory=dict)
    ranks: dict[int, int] = field(default_factory=dict)
    uncopied: Sequence[Any] = ()
    reference: Callable[..., Any] | None = None
    attributes: Sequence[threads.PerThread] = ()
    bases: Sequence[Tensor] = ()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Bind this model copy's closure variables and globals. It may only be called or walked inside."""
        with threads.installed(self.attributes):
            outer = [(variable, variable.get()) for variable, _ in self.bindings]
            for variable, value in self.bindings:
                variable.set(value)
            try:
                yield
            finally:
                self.bindings = [(variable, variable.get()) for variable, _ in self.bindings]
                for variable, value in reversed(outer):
                    variable.set(value)

    def twin(self) -> "ModelCopy":
        """An original's tensors, with functions and variables that no other thread uses."""
        parts = self.fn, self.loss, self.stateful_arguments, self.reference
        twins = Twins(Snapshot(parts))
        fn, loss, stateful_arguments, reference = twins.of(parts)
        return ModelCopy(fn, loss, stateful_arguments, reference=reference, attributes=twins.attributes)

    @contextmanager
    def rewinding(self) -> Iterator[None]:
        """Undo the rebinding of variables and module attributes in the block, such as a call counter's."""
        with self.installed():
            modules = [
                module
                for module in self.reach().modules.values()
                if not isinstance(module, compat.ScriptModule)
            ]
        scopes = [(scope, dict(scope)) for module in modules for scope in (vars(module), module._buffers)]
        bindings = self.bindings
        try:
            yield
        finally:
            self.bindings = bindings
            for scope, before in scopes:
                scope.update(before)

    def reach(self) -> Reach:
        others = {**self.stateful_arguments, "loss": self.loss, "reference": self.reference}
        return reach(self.fn, others, self.ranks, self.uncopied)

    def share_equal_weights(self, other: "ModelCopy") -> None:
        """Share the memory of each parameter that equals the other copy's, unless a tensor overlaps it."""
        with other.installed():
            theirs = other.reach().tensors
        with self.installed():
            overlapped = overlapped_names(ours := self.reach().tensors)
            for name, weight in ours.items():
                same = (
                    theirs.get(name) if isinstance(weight, nn.Parameter) and name not in overlapped else None
                )
                if same is not None and is_alike(weight, same) and are_equal(weight, same):
                    weight.data = same.data

    def copy(self, convert: Convert | None = None, *, fresh_scripts: bool = False) -> "ModelCopy":
        """Another model copy. With `fresh_scripts`, its TorchScript code has no optimised plan yet."""
        with self.installed():
            found = self.reach()
            clones = Clones([*found.tensors.values(), *self.bases], convert)
            memo: dict[int, Any] = {id(tensor): clones.held(tensor) for tensor in found.tensors.values()}
            for thing in found.foreign:
                is_script = isinstance(thing, compat.ScriptFunction)
                memo[id(thing)] = (
                    fresh_function(thing) if is_script and fresh_scripts else copy_or_share(thing)
                )
            for module in found.modules.values():
                if isinstance(module, compat.ScriptModule) and id(module) not in memo:
                    duplicate = script_copy(module, lambda tensor: memo[id(tensor)], fresh=fresh_scripts)
                    members = dict(duplicate.named_modules())
                    memo.update({id(member): members[path] for path, member in module.named_modules()})
            memo.update({id(leaf): leaf for leaf in self.hidden.values()})
            parts = self.fn, self.loss, self.stateful_arguments, self.reference
            fn, loss, stateful_arguments, reference = copy.deepcopy(parts, memo)
            for module in found.modules.values():
                _adopt_scripted(module, memo)
            bindings = [(variable, copy_or_share(variable.get(), memo)) for variable in found.variables]
            shared = [
                value for edge, value in bindings if value is edge.value and not isinstance(value, Tensor)
            ]
            for leaf in self.hidden.values():
                own = {
                    "grad": None,
                    "data": (convert or torch.clone)(leaf.detach()).clone(),
                    "requires_grad": True,
                }
                bindings += [
                    (Edge(None, "", "", Fields(leaf, [key]), key), value) for key, value in own.items()
                ]
            for module in found.modules.values():
                compat.compile_alike(module, memo.get(id(module), module))
            ranks = {id(memo.get(id(each), each)): rank for rank, each in enumerate(found.unordered)}
            bases = [clones.source(x) for x in found.tensors.values() if clones.origin(x) is not x]
            return ModelCopy(
                fn,
                loss,
                stateful_arguments,
                bindings,
                self.hidden,
                ranks,
                shared,
                reference,
                self.attributes,
                bases,
            )


def _adopt_scripted(module: nn.Module, memo: dict[int, Any]) -> None:
    """A module that copies its submodules in a way of its own, as e3nn's do, never meets the memo."""
    for name, child in memo.get(id(module), module).named_children():
        original = getattr(module, name, None)
        if isinstance(child, compat.ScriptModule) and memo.get(id(original), child) is not child:
            setattr(memo[id(module)], name, memo[id(original)])


def copy_or_share(thing: Any, memo: dict[int, Any] | None = None) -> Any:
    """A deep copy, or the thing itself if it is a lock, an open file or the like."""
    if isinstance(thing, compat.ScriptFunction):
        return (memo or {}).get(id(thing), thing)
    try:
        return copy.deepcopy(thing, memo)
    except Exception:
        if isinstance(thing, nn.Module):
            raise
        return thing


def fresh_function(function: Any) -> Any:
    """A scripted function's graph under a new executor."""
    if any(argument.has_default_value() for argument in function.schema.arguments):
        return function  # the copy would lose its defaults
    return compat.function_from_graph(function.name, function.graph.copy())


def script_copy(module: Any, counterpart: Convert, *, fresh: bool) -> Any:
    """A copy that holds each parameter's and buffer's counterpart. Unless fresh, it shares the executors."""
    duplicate = None
    if fresh:
        with suppress(RuntimeError):  # one that calls back into Python cannot be saved
            duplicate = compat.load_script(io.BytesIO(module.save_to_buffer()))
    if duplicate is None:
        # This is done in C++, which ignores the memo and makes parameters non-leaves.
        duplicate = copy.deepcopy(module)
    members = dict(duplicate.named_modules())
    for path, original in module.named_modules():
        for name, tensor in (
            *original.named_parameters(recurse=False),
            *original.named_buffers(recurse=False),
        ):
            setattr(members[path], name, counterpart(tensor))
    return duplicate


@contextmanager
def preserved(tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Undo what the block does to these tensors' values."""
    before = {
        name: tensor.detach().clone() for name, tensor in tensors.items() if tensor.layout == torch.strided
    }
    try:
        yield
    finally:
        for name, value in before.items():
            if tensors[name].shape == value.shape and not torch.equal(tensors[name], value):
                tensors[name].data.copy_(value)  # so that a graph which saved it can still run backward
