"""One graph as a node of PyTorch's autograd. Its backward is another, and so on for any order."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.engines.symbols import Sizes, at, evaluate
from gradgauge.errors import UsageError
from gradgauge.joint.autograd.batching import BatchedProgram, BatchedRun
from gradgauge.joint.autograd.executable import Executable
from gradgauge.joint.autograd.guard import GUARD
from gradgauge.joint.ir.linearity import Steps
from gradgauge.joint.ir.program import Scalar, constant_at
from gradgauge.joint.ir.sizes import laid_out, mapped, with_layout

_USES_BEFORE_NARROWING = 10
ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class BackwardKey(NamedTuple):
    """Which backward is wanted.

    Attributes:
        cotangents: For each output, None if it gets no cotangent; otherwise whether that requires grad.
        groups: For each group of inputs, whether anyone wants its gradients.
        cuts: Results of the forward, by their place in `wrt`, at which the backward stops. It gives their
            gradients, and PyTorch carries those on.
    """

    cotangents: tuple[bool | None, ...]
    groups: tuple[bool, ...]
    create_graph: bool
    cuts: tuple[int, ...] = ()

    def widened(self) -> "BackwardKey":
        return self._replace(groups=(True,) * len(self.groups))


@dataclass(frozen=True)
class Alias:
    """An output that eager gives as a view of an input, or of another output."""

    place: int
    of_output: bool
    base: int
    geometry: tuple[Any, ...]


@dataclass(frozen=True)
class Stage:
    """Outputs that are computed from the same other outputs, and so can share an autograd node."""

    outputs: tuple[int, ...]
    ancestors: tuple[int, ...]


@dataclass
class Handover:
    """What the later nodes of a call leave for its first, in one backward pass."""

    backward_pass: int
    cotangents: dict[int, Tensor] = field(default_factory=dict)
    gradients: list[tuple[int, Tensor]] = field(default_factory=list)
    results: dict[int, Tensor] = field(default_factory=dict)
    saved: Sequence[Tensor] | None = None


@dataclass(eq=False)
class GraphFunction:
    """A graph that runs as an autograd node. It takes values, adds its constants, and gives outputs.

    Its backward takes the same values and constants, then the `kept` outputs, the saved values and the
    cotangents.

    Attributes:
        feed: Which values the executable takes.
        differentiable: For each output, whether it requires grad.
        saved: Where each saved value is among the executable's outputs.
        wrt: Which values the outputs are differentiable in.
        groups: Places in `wrt` whose gradients are usually wanted together.
        answers: In a backward, the place in its parent's `wrt` that each output is the gradient of.
        transformed: Whether it was traced for use inside `torch.func` transforms.
        holds: The sizes for which it was traced.
        stages: The autograd nodes of a forward, if one will not do. Without them it has no `kept` outputs.
        kept: Outputs in which a caller can differentiate others. `leaves` are those that are leaves.
        results: The places in `wrt` of kept outputs that are no leaves. They are in no group.
        hooked: Those of the `results` that a module's backward hook watches.
        derive: Traces a backward; None once the function's source is gone.
        nonlinear: A backward's steps that are not linear in its cotangents.
        passed: The forward's results that a higher derivative passes inside this graph.
    """

    executable: Executable
    feed: Sequence[int]
    constants: list[Tensor | Scalar]
    differentiable: Sequence[bool]
    saved: Sequence[int]
    wrt: Sequence[int]
    groups: Sequence[Sequence[int]]
    answers: Sequence[int] | None = None
    aliases: Sequence[Alias] = ()
    transformed: bool = False
    holds: str = "True"
    derive: Callable[..., "GraphFunction"] | None = None
    backwards: dict[BackwardKey, "GraphFunction"] = field(default_factory=dict)
    borrowed: Counter[BackwardKey] = field(default_factory=Counter)
    stages: Sequence[Stage] = ()
    kept: Sequence[int] = ()
    leaves: Sequence[int] = ()
    results: Sequence[int] = ()
    hooked: Sequence[int] = ()
    has_scalars: bool = False
    nonlinear: Steps = field(default_factory=Steps)
    passed: Collection[int] = ()

    def __post_init__(self) -> None:
        self.has_scalars = any(isinstance(constant, Scalar) for constant in self.constants)
        self.needs_autograd = any(self.differentiable)
        self.inert = [place for place, flag in enumerate(self.differentiable) if not flag]

    def apply(self, values: list[Tensor], sizes: Sizes) -> Sequence[Tensor]:
        """The outputs, joined to autograd. It takes `values` over."""
        if self.constants:
            values += self.constants_at(sizes)
        if self.transformed or compat.transforms_active() or compat.in_forward_mode():
            outputs = _Transformed.apply(_Task(self, sizes), *values)
            return [y if flag else y.detach() for y, flag in zip(outputs, self.differentiable, strict=False)]
        if not self.needs_autograd:
            return self.run(values, sizes, release=True)[: len(self.differentiable)]
        sources = [*map(values.__getitem__, self.wrt)] or [ANCHOR]
        if torch.is_grad_enabled():
            return _as_node(self, sizes, values, *sources)
        with torch.enable_grad():  # the function turned gradients on for itself
            return _as_node(self, sizes, values, *sources)

    def constants_at(self, sizes: Sizes) -> list[Any]:
        return [constant_at(sizes, x) for x in self.constants] if self.has_scalars else self.constants

    def wanted_groups(self, edges: Sequence[tuple[Any, int]]) -> tuple[bool, ...]:
        return tuple(
            any(edges[n][0] is not None and compat.will_run(edges[n][0]) for n in group)
            for group in self.groups
        )

    def watched(self, given: Mapping[int, tuple[Tensor, tuple[Any, int]]]) -> tuple[int, ...]:
        """The `results` whose gradients the running backward pass shows to anyone.

        `given` has their tensors and edges, by their place among the values.
        """
        requested, found = compat.requested_edges(), []
        for place in self.results:
            tensor, edge = given.get(self.wrt[place], (None, (None, 0)))
            if tensor is not None and edge[0] is not None:
                changed = tensor.grad_fn is not edge[0]  # then its earlier hooks can no longer be seen
                has_hooks = changed or place in self.hooked or tensor.retains_grad or compat.has_hooks(tensor)
                found += [place] if has_hooks or requested is None or edge in requested else []
        return tuple(found)

    def run(self, values: list[Tensor], sizes: Sizes, release: bool = False) -> list[Tensor]:
        self.count_run()
        inputs = [*map(values.__getitem__, self.feed)]
        if release and not self.aliases:
            values.clear()  # lets the engine free each saved value as soon as it is done with it
        made = self.executable(inputs, sizes)
        if self.executable.program.asserts:
            self.executable.program.require_asserts(made)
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
        sizes: Sizes,
        versions: Sequence[int],
        cotangents: Sequence[Tensor | None],
    ) -> list[Tensor | None]:
        """One for each of `wrt`. `versions` are those that the first values had in the forward."""
        gradients: list[Tensor | None] = [None] * len(self.wrt)
        given = [
            _dense(t) for t, flag in zip(cotangents, request.cotangents, strict=False) if flag is not None
        ]
        if not given or not (any(request.groups) or request.cuts):
            return gradients
        guard: Any = sizes.get(GUARD)
        changes = guard and guard.state and guard.changes()
        function = self.derive(request, changes) if changes and self.derive else self.backward(request)
        if function is None:
            return self._summed(request, values, sizes, versions, cotangents)
        if guard and (function.nonlinear or function.passed):
            guard.require_exact(function.nonlinear, function.passed)
        if function.holds != "True" and not evaluate(function.holds, sizes):
            raise UsageError(
                "This derivative holds only for other sizes or numbers than the forward's. "
                "Run the forward again: it will be traced for these."
            )
        now = compat.versions(values[: len(versions)])
        if now != versions and any(now[n] != versions[n] for n in function.feed if n < len(versions)):
            raise RuntimeError(
                "A tensor that the compiled backward needs has been modified by an inplace operation "
                "since the forward. Change a clone of it, or run the backward first."
            )
        values += given
        del given  # so that the engine can free a dense copy early
        for place, gradient in zip(function.answers or (), function.apply(values, sizes), strict=True):
            gradients[place] = gradient
        return gradients

    def _summed(self, request: BackwardKey, values: list[Tensor], *rest: Any) -> list[Tensor | None]:
        """A saved model has a backward for each output alone, and a backward is linear."""
        given = [place for place, flag in enumerate(request.cotangents) if flag is not None]
        if len(given) == 1 or request.create_graph:
            raise UsageError(
                "This derivative was not traced before the model was saved. Take it once before saving."
            )
        parts = [self.gradients(alone(request, place), list(values), *rest) for place in given]
        columns = [[part for part in column if part is not None] for column in zip(*parts, strict=True)]
        return [sum(column[1:], column[0]) if column else None for column in columns]

    def tangents(
        self, values: list[Tensor], outputs: Sequence[Tensor], given: Sequence[Tensor | None], sizes: Sizes
    ) -> list[Tensor | None]:
        """Forward mode. A backward is linear in its cotangents, and its own backward there is the jvp."""
        tangents: list[Tensor | None] = [None] * len(self.differentiable)
        moving = [given[place] is not None for place in self.wrt]
        groups = tuple(any(moving[n] for n in group) for group in self.groups)
        if not any(groups):
            return tangents
        request = BackwardKey(tuple(flag or None for flag in self.differentiable), groups, create_graph=True)
        if (first := self.backward(request)) is None:
            raise UsageError("Forward mode was not traced before the model was saved. Use it before saving.")
        places = [place for place, flag in enumerate(self.differentiable) if flag]
        start = len(values)
        values += [*(_dense(torch.zeros_like(outputs[n])) for n in places), *first.constants_at(sizes)]
        made = _Transformed.apply(_Task(first, sizes), *values)
        pairs = zip(first.answers or (), first.differentiable, strict=True)
        cotangents = [given[self.wrt[place]] if flag else None for place, flag in pairs]
        keeps = torch.is_grad_enabled()
        second = BackwardKey(
            tuple(None if cotangent is None else keeps for cotangent in cotangents),
            tuple(first.wrt[group[0]] >= start for group in first.groups),
            keeps,
        )
        found = first.gradients(second, [*values, *(made[n] for n in first.saved)], sizes, (), cotangents)
        for place, tangent in zip(first.wrt, found, strict=True):
            if place >= start:
                tangents[places[place - start]] = tangent
        return tangents

    def without_gradients(self) -> "GraphFunction":
        return replace(self, differentiable=[False] * len(self.differentiable), stages=())

    def without_source(self) -> "GraphFunction":
        backwards = {request: function.without_source() for request, function in self.backwards.items()}
        return replace(self, derive=None, backwards=backwards, borrowed=Counter())


def alone(request: BackwardKey, place: int) -> BackwardKey:
    return request._replace(
        cotangents=tuple(f if n == place else None for n, f in enumerate(request.cotangents))
    )


def _dense(cotangent: Any) -> Tensor:
    dense = cotangent.contiguous()
    return laid_out(dense, None) if dense.is_conj() or dense.is_neg() else dense


class GraphNode(torch.autograd.Function):
    """Inputs are kept with their versions, not saved: only those that a backward reads must not change."""

    @staticmethod
    def forward(ctx: Any, function: GraphFunction, sizes: Sizes, values: Any, *_: Tensor) -> Any:
        made = function.run(values, sizes)
        GraphNode.keep(ctx, function, sizes, values, made)
        if function.inert:
            ctx.mark_non_differentiable(*[made[place] for place in function.inert])
        return tuple(made[: len(function.differentiable)])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        function, cuts = ctx.function, ()
        if function.results and ctx.values:
            edges = ctx.next_functions
            cuts = function.watched(
                {function.wrt[n]: (ctx.values[function.wrt[n]], edges[n]) for n in function.results}
            )
        return None, None, None, *GraphNode.gradients(ctx, cotangents, None, cuts)

    @staticmethod
    def keep(ctx: Any, function: GraphFunction, sizes: Sizes, values: list[Tensor], made: Any) -> None:
        ctx.function, ctx.sizes, ctx.values, ctx.versions = function, sizes, values, compat.versions(values)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*map(made.__getitem__, function.saved))
        ctx.is_packed = compat.has_saved_tensors_hooks()

    @staticmethod
    def saved(ctx: Any) -> Sequence[Tensor]:
        """An unpack hook may give another layout than the backward was built for."""
        if not ctx.is_packed:
            return ctx.saved_tensors
        orders = map(ctx.function.executable.program.orders.__getitem__, ctx.function.saved)
        return [with_layout(x, order) for x, order in zip(ctx.saved_tensors, orders, strict=True)]

    @staticmethod
    def gradients(
        ctx: Any, cotangents: Sequence[Tensor | None], handover: Handover | None, cuts: tuple[int, ...] = ()
    ) -> list[Any]:
        """One for each of the node's sources. With both `handover` and `cuts`, a later node is asking."""
        function, create_graph = ctx.function, _needs_graph()
        flags = tuple([None if t is None else create_graph and _requires_grad(t) for t in cotangents])
        if not function.wrt or flags.count(None) == len(flags):
            return [None] * max(len(function.wrt), 1)
        if ctx.values is None:
            raise second_backward()
        if handover is None:
            values = [*ctx.values, *GraphNode.saved(ctx)]
        else:
            handover.saved = handover.saved or GraphNode.saved(ctx)  # a checkpoint gives them only once
            values = [*(handover.results.get(n, x) for n, x in enumerate(ctx.values)), *handover.saved]
        if not (compat.graph_is_kept() or (handover and cuts)):
            ctx.values = None
            ctx.maybe_clear_saved_tensors()
            if handover:
                handover.saved = None
        groups: tuple[bool, ...] = (True,)
        if len(function.groups) != 1 or cuts:
            groups = function.wanted_groups(ctx.next_functions)
        request = BackwardKey(flags, groups, create_graph, cuts)
        return _unbatched(partial(function.gradients, request, values, ctx.sizes, ctx.versions), cotangents)


_as_node = compat.bare_apply(GraphNode)


def second_backward() -> RuntimeError:
    return RuntimeError(
        "Trying to backward through the graph a second time. A compiled function frees all its "
        "saved tensors at once: give the first backward retain_graph=True."
    )


def _unbatched(run: Callable[..., list[Any]], tensors: Sequence[Tensor | None]) -> list[Any]:
    for tensor in tensors:
        if tensor is not None and compat.is_legacy_batched(tensor):
            return compat.under_legacy_vmap(run, tensors)
    return run(tensors)


def _needs_graph() -> bool:
    """In forward mode a gradient has a tangent, which is derived from its graph."""
    return torch.is_grad_enabled() or compat.in_forward_mode()


def _requires_grad(tensor: Tensor) -> bool:
    return compat.in_forward_mode() or any(layer.requires_grad for layer in compat.layers(tensor))


@dataclass(frozen=True)
class _Task:
    function: GraphFunction
    sizes: Sizes
    is_dual: bool = field(default_factory=compat.in_forward_mode)


class _Transformed(torch.autograd.Function):
    """The same in forward mode and under `torch.func`, which must see each tensor go in or come out."""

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
        kept = (*inputs[1:], *(output[place] for place in ctx.task.function.saved))
        ctx.save_for_backward(*kept, *output[: len(ctx.task.function.differentiable) * ctx.task.is_dual])
        if ctx.task.is_dual:
            ctx.save_for_forward(*kept, *output[: len(ctx.task.function.differentiable)])
        ctx.counts = len(inputs) - 1, len(kept), [(y.shape, y.dtype, y.device) for y in output]

    @staticmethod
    def jvp(ctx: Any, _: None, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        _, kept, looks = ctx.counts
        saved = ctx.saved_tensors
        run = partial(ctx.task.function.tangents, list(saved[:kept]), saved[kept:], sizes=ctx.task.sizes)
        found = dict(enumerate(_unbatched(run, given)))
        return tuple(
            torch.zeros(shape, dtype=dtype, device=device)
            if found.get(place) is None and (dtype.is_floating_point or dtype.is_complex)
            else found.get(place)
            for place, (shape, dtype, device) in enumerate(looks)
        )

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        function, create_graph, (inputs, kept, _) = ctx.task.function, _needs_graph(), ctx.counts
        values = list(ctx.saved_tensors[:kept])
        gradients: list[Tensor | None] = [None] * inputs
        pairs = zip(cotangents, function.differentiable, strict=False)
        flags = tuple(create_graph if flag and cotangent is not None else None for cotangent, flag in pairs)
        request = BackwardKey(flags, (True,) * len(function.groups), create_graph)
        run = partial(function.gradients, request, values, ctx.task.sizes, ())
        found = _unbatched(run, cotangents)
        for place, gradient in zip(function.wrt, found, strict=True):
            gradients[place] = gradient
        return None, *gradients
