"""One graph as a node of PyTorch's autograd. Its backward is another, and so on for any order."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgauge import compat
from gradgauge.engines.symbols import Sizes, at, evaluate
from gradgauge.errors import UsageError
from gradgauge.joint.autograd.batching import BatchedProgram, BatchedRun
from gradgauge.joint.autograd.executable import Executable
from gradgauge.joint.ir.sizes import is_laid_out, laid_out, mapped

_USES_BEFORE_NARROWING = 10
_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class BackwardKey(NamedTuple):
    """Which backward is wanted.

    Attributes:
        cotangents: For each output, None if it gets no cotangent; otherwise whether that requires grad.
        groups: For each group of inputs, whether anyone wants its gradients.
    """

    cotangents: tuple[bool | None, ...]
    groups: tuple[bool, ...]
    create_graph: bool

    def widened(self) -> "BackwardKey":
        return self._replace(groups=(True,) * len(self.groups))


@dataclass(frozen=True)
class Alias:
    """An output that eager gives as a view of an input, or of another output."""

    place: int
    of_output: bool
    base: int
    geometry: tuple[Any, ...]


@dataclass(eq=False)
class GraphFunction:
    """A graph that runs as an autograd node. It takes values, adds its constants, and gives outputs.

    Its backward takes the same values and constants, then the saved values, then the cotangents.

    Attributes:
        feed: Which values the executable takes.
        differentiable: For each output, whether it requires grad.
        saved: Where each saved value is among the executable's outputs.
        wrt: Which values the outputs are differentiable in.
        groups: Places in `wrt` whose gradients are usually wanted together.
        answers: In a backward, the place in its parent's `wrt` that each output is the gradient of.
        transformed: Whether it was traced for use inside `torch.func` transforms.
        holds: The sizes for which it was traced.
        derive: Traces a backward; None once the function's source is gone.
    """

    executable: Executable
    feed: Sequence[int]
    constants: list[Tensor]
    differentiable: Sequence[bool]
    saved: Sequence[int]
    wrt: Sequence[int]
    groups: Sequence[Sequence[int]]
    answers: Sequence[int] | None = None
    aliases: Sequence[Alias] = ()
    transformed: bool = False
    holds: str = "True"
    derive: Callable[[BackwardKey], "GraphFunction"] | None = None
    backwards: dict[BackwardKey, "GraphFunction"] = field(default_factory=dict)
    borrowed: Counter[BackwardKey] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.needs_autograd = any(self.differentiable)
        self.inert = [place for place, flag in enumerate(self.differentiable) if not flag]

    def apply(self, values: list[Tensor], sizes: Sizes) -> Sequence[Tensor]:
        """The outputs, joined to autograd. It takes `values` over."""
        values += self.constants
        if self.transformed or compat.transforms_active():
            outputs = _Transformed.apply(_Task(self, sizes), *values)
            return [y if flag else y.detach() for y, flag in zip(outputs, self.differentiable, strict=False)]
        if not self.needs_autograd:
            return self.run(values, sizes, release=True)[: len(self.differentiable)]
        sources = [values[place] for place in self.wrt] or [_ANCHOR]
        if torch.is_grad_enabled():
            return _Plain.apply(self, sizes, values, *sources)
        with torch.enable_grad():  # the function turned gradients on for itself
            return _Plain.apply(self, sizes, values, *sources)

    def run(self, values: list[Tensor], sizes: Sizes, release: bool = False) -> list[Tensor]:
        self.count_run()
        inputs = [values[place] for place in self.feed]
        if release and not self.aliases:
            values.clear()  # lets the engine free each saved value as soon as it is done with it
        made = self.executable(inputs, sizes)
        for alias in self.aliases:
            base = (made if alias.of_output else values)[alias.base]
            shape, strides, offset = mapped(partial(at, sizes), alias.geometry)
            view = base.as_strided(shape, strides, base.storage_offset() + offset)
            made[alias.place] = view if self.differentiable[alias.place] else view.detach()
        return made

    def count_run(self) -> None:
        stats = self.executable.build_cache.stats
        if self.answers is None:
            stats.forward_runs += 1
        else:
            stats.backward_runs += 1

    def default_request(self) -> BackwardKey:
        cotangents = tuple(False if flag else None for flag in self.differentiable)
        return BackwardKey(cotangents, (True,) * len(self.groups), create_graph=False)

    def backward(self, request: BackwardKey) -> "GraphFunction | None":
        """A graph that is already built and gives more gradients serves until a narrower one would pay."""
        found = self.backwards.get(request)
        if found and found.executable.is_built:
            return found
        wide = self.backwards.get(request.widened())
        if self.derive is None:
            return found or wide
        if wide and wide.executable.is_built and self.borrowed[request] < _USES_BEFORE_NARROWING:
            self.borrowed[request] += 1
            return wide
        if found is None:
            found = self.backwards[request] = self.derive(request)
        return found

    def gradients(
        self,
        request: BackwardKey,
        values: list[Tensor],
        cotangents: Sequence[Tensor | None],
        sizes: Sizes,
        versions: Sequence[int] = (),
    ) -> list[Tensor | None]:
        """One for each of `wrt`. `versions` are those that the first values had in the forward."""
        gradients: list[Tensor | None] = [None] * len(self.wrt)
        given = [place for place, flag in enumerate(request.cotangents) if flag is not None]
        if not given or not any(request.groups):
            return gradients
        function = self.backward(request)
        if function is None:
            return self._summed(request, given, values, cotangents, sizes, versions)
        if function.holds != "True" and not evaluate(function.holds, sizes):
            raise UsageError(
                "This derivative holds only for other sizes than the forward's. Run the forward again: "
                "it will be traced for these sizes."
            )
        now = compat.versions(values[: len(versions)])
        if now != versions and any(now[n] != versions[n] for n in function.feed if n < len(versions)):
            raise RuntimeError(
                "A tensor that the compiled backward needs has been modified by an inplace operation "
                "since the forward. Change a clone of it, or run the backward first."
            )
        values += [_dense(cotangents[place]) for place in given]
        for place, gradient in zip(function.answers or (), function.apply(values, sizes), strict=True):
            gradients[place] = gradient
        return gradients

    def _summed(
        self, request: BackwardKey, given: list[int], values: list[Tensor], *rest: Any
    ) -> list[Tensor | None]:
        """A saved model has a backward for each output alone, and a backward is linear."""
        if len(given) == 1 or request.create_graph:
            raise UsageError(
                "This derivative was not traced before the model was saved. Take it once before saving."
            )
        parts = [self.gradients(alone(request, place), list(values), *rest) for place in given]
        columns = [[part for part in column if part is not None] for column in zip(*parts, strict=True)]
        return [sum(column[1:], column[0]) if column else None for column in columns]

    def without_source(self) -> "GraphFunction":
        backwards = {request: function.without_source() for request, function in self.backwards.items()}
        return replace(self, derive=None, backwards=backwards, borrowed=Counter())


def alone(request: BackwardKey, place: int) -> BackwardKey:
    return request._replace(
        cotangents=tuple(f if n == place else None for n, f in enumerate(request.cotangents))
    )


def _dense(cotangent: Any) -> Tensor:
    if compat.is_legacy_batched(cotangent):
        raise UsageError(
            "A compiled backward cannot take is_grads_batched or vectorize=True. "
            "Use torch.func.jacrev or torch.vmap."
        )
    return cotangent if is_laid_out(cotangent, None) else laid_out(cotangent, None)


class _Plain(torch.autograd.Function):
    """Inputs are kept with their versions, not saved: only those that a backward reads must not change."""

    @staticmethod
    def forward(
        ctx: Any, function: GraphFunction, sizes: Sizes, values: list[Tensor], *_: Tensor
    ) -> tuple[Tensor, ...]:
        made = function.run(values, sizes)
        ctx.function, ctx.sizes, ctx.values, ctx.versions = function, sizes, values, compat.versions(values)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[made[place] for place in function.saved])
        if function.inert:
            ctx.mark_non_differentiable(*[made[place] for place in function.inert])
        return tuple(made[: len(function.differentiable)])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        function, create_graph = ctx.function, torch.is_grad_enabled()
        if not function.wrt or all(cotangent is None for cotangent in cotangents):
            return (None,) * (3 + max(len(function.wrt), 1))
        if ctx.values is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. A compiled function frees all its "
                "saved tensors at once: give the first backward retain_graph=True."
            )
        values = [*ctx.values, *ctx.saved_tensors]
        if not compat.graph_is_kept():
            ctx.values = None
            ctx.maybe_clear_saved_tensors()
        groups: tuple[bool, ...] = (True,)
        if len(function.groups) > 1:
            edges = ctx.next_functions
            groups = tuple(
                any(edges[n][0] is not None and compat.will_run(edges[n][0]) for n in group)
                for group in function.groups
            )
        flags = tuple([None if t is None else create_graph and _requires_grad(t) for t in cotangents])
        request = BackwardKey(flags, groups, create_graph)
        return None, None, None, *function.gradients(request, values, cotangents, ctx.sizes, ctx.versions)


def _requires_grad(tensor: Tensor) -> bool:
    return any(layer.requires_grad for layer in compat.layers(tensor))


@dataclass(frozen=True)
class _Task:
    function: GraphFunction
    sizes: Sizes


class _Transformed(torch.autograd.Function):
    """The same under `torch.func`, which must see every tensor as an input or an output."""

    generate_vmap_rule = True

    @staticmethod
    def forward(task: _Task, *values: Tensor) -> tuple[Tensor, ...]:
        task.function.count_run()
        return BatchedRun.apply(
            BatchedProgram(task.function.executable, task.sizes),
            *(values[place] for place in task.function.feed),
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.task = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:], *(output[place] for place in ctx.task.function.saved))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        function, create_graph, values = ctx.task.function, torch.is_grad_enabled(), list(ctx.saved_tensors)
        gradients: list[Tensor | None] = [None] * (len(values) - len(function.saved))
        pairs = zip(cotangents, function.differentiable, strict=False)
        flags = tuple(create_graph if flag and cotangent is not None else None for cotangent, flag in pairs)
        request = BackwardKey(flags, (True,) * len(function.groups), create_graph)
        found = function.gradients(request, values, cotangents, ctx.task.sizes)
        for place, gradient in zip(function.wrt, found, strict=True):
            gradients[place] = gradient
        return None, *gradients
