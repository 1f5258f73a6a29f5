"""The call to split. Running it leaves the user's tensors and random state as they were."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.base import compat
from gradgauge.base.objects import pytree
from gradgauge.base.objects.graph import leaves_under
from gradgauge.base.objects.introspection import positional_names
from gradgauge.base.objects.pytree import is_inexact
from gradgauge.base.objects.reach import reach, unused_name
from gradgauge.base.util.seeding import kept_generators
from gradgauge.case import Case, Inputs
from gradgauge.case.cloning import Clones
from gradgauge.case.model_copy import preserved
from gradgauge.case.prepared import named_arguments, select
from gradgauge.errors import case_failure
from gradgauge.steps.standalone import cotangent


@dataclass(frozen=True)
class ExampleRun:
    """One run.

    Attributes:
        outputs: The tensors of its result.
        ends: What a backward starts from: the case's loss, or every output that requires grad.
        leaves: By name, the parameters and inputs that autograd leads to from there.
        draws: Whether it used random numbers.
    """

    outputs: list[Tensor]
    ends: list[Tensor]
    leaves: dict[str, Tensor]
    draws: bool

    def gradients(self, cotangents: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        wanted = list(self.leaves.values())
        try:
            return torch.autograd.grad(self.ends, wanted, cotangents, retain_graph=True, allow_unused=True)
        except RuntimeError as error:
            raise case_failure("The model's backward", error) from error

    def cotangents(self) -> list[Tensor]:
        return [cotangent(0, place, end.shape, end.dtype).to(end) for place, end in enumerate(self.ends)]


class Example:
    """`state` has the tensors that the function holds, by name.

    `spent` are the places of the results whose graph the model's own `autograd.grad` has freed.
    """

    def __init__(self, case: Case) -> None:
        self.case = case
        self.state = reach(case.fn).tensors
        self.spent: set[int] = set()
        self._own = {id(tensor) for tensor in self.state.values()}
        given = self.named(case.inputs)
        floating = [name for name, tensor in {**self.state, **given}.items() if is_inexact(tensor)]
        self._chosen = (
            None if case.wrt is None else {name for key in case.wrt for name in select(key, floating)}
        )
        self._asked = {id(tensor) for name, tensor in given.items() if name in (self._chosen or ())}

    def inputs(self) -> Inputs:
        """Copies of the arguments. One that is no leaf, and so may be written to, stays none."""
        derive = Clones(pytree.tensors(self.case.inputs)).deriver()

        def copied(tensor: Tensor) -> Tensor:
            is_kept = id(tensor) in self._own or isinstance(tensor, nn.Parameter)
            return (
                tensor
                if is_kept
                else derive(tensor).requires_grad_(tensor.requires_grad or id(tensor) in self._asked)
            )

        return Inputs(*pytree.map_tensors(copied, (self.case.args, dict(self.case.kwargs))))

    def named(self, inputs: Inputs) -> dict[str, Tensor]:
        """The tensors among the arguments, by the expression that reaches each."""
        found: dict[str, Tensor] = {}
        for root, argument in named_arguments(positional_names(self.case.fn), inputs):
            for name, leaf in pytree.named_leaves(argument, root):
                held = dict(leaf.named_parameters(name)) if isinstance(leaf, nn.Module) else {name: leaf}
                for path, tensor in held.items():
                    if isinstance(tensor, Tensor) and id(tensor) not in self._own:
                        found[unused_name(path, {**self.state, **found})] = tensor
        return found

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Sets what `Case.wrt` asks for; afterwards puts back flags, buffers and the random state."""
        flags = [(tensor, tensor.requires_grad) for tensor in self.state.values() if tensor.is_leaf]
        buffers = {name: x for name, x in self.state.items() if not isinstance(x, nn.Parameter)}
        for name, tensor in self.state.items():
            if self._chosen is not None and tensor.is_leaf:
                tensor.requires_grad_(name in self._chosen)
        try:
            with kept_generators(), torch.enable_grad(), preserved(buffers):
                yield
        finally:
            for tensor, flag in flags:
                tensor.requires_grad_(flag)

    def call(
        self, fn: Callable[..., Any], inputs: Inputs | None = None, is_eager: bool = False
    ) -> ExampleRun:
        inputs = inputs or self.inputs()
        tensors = {**{name: _leaf_of(x) for name, x in self.named(inputs).items()}, **self.state}
        before = torch.get_rng_state()
        result = fn(*inputs.args, **inputs.kwargs)
        draws = not torch.equal(before, torch.get_rng_state())
        ends = pytree.tensors(self.case.loss(result) if self.case.loss else result)
        if is_eager and _is_freed(ends):
            self.spent = {place for place, end in enumerate(ends) if _is_freed([end])}
        ends = [end for place, end in enumerate(ends) if end.requires_grad and place not in self.spent]
        ends = list({id(end): end for end in ends}.values())
        reached = leaves_under(ends)
        leaves = {
            name: tensor for name, tensor in tensors.items() if id(tensor) in reached and tensor.requires_grad
        }
        return ExampleRun(pytree.tensors(result), ends, leaves, draws)

    def in_eager(self) -> ExampleRun:
        try:
            with self.undone():
                return self.call(self.case.fn, is_eager=True)
        except Exception as error:
            raise case_failure("The model's forward", error) from error


def _is_freed(results: Sequence[Tensor]) -> bool:
    """As the energy's graph is, once a potential in `eval()` has taken its forces."""
    ends = [result for result in results if result.requires_grad]
    try:
        if leaves := [leaf for leaf in leaves_under(ends).values() if leaf.requires_grad]:
            zeros = list(map(torch.zeros_like, ends))
            torch.autograd.grad(ends, leaves, zeros, retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        return compat.is_second_backward(error)
    return False


def _leaf_of(copy: Tensor) -> Tensor:
    return next(iter(leaves_under([copy]).values()), copy)
