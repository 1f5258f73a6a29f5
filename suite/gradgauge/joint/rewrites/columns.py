"""Finding the derivatives that a function takes, however it spells them.

Where rows are independent, column `j` of `grad(y.sum(), x)` is the derivative of each row of `y` along
`x[:, j]`. A first trace only notes such columns. A second gives the function each of them by the plan,
and the reverse sweeps that nothing reads any more drop out of the graph.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects.graph import Edge
from gradgauge.engines.symbols import frozen
from gradgauge.joint.record.interception import Interceptor
from gradgauge.joint.record.recorder import Recorder
from gradgauge.joint.rewrites.experts import by_groups
from gradgauge.joint.rewrites.plan import Plan, cheapest
from gradgauge.joint.rewrites.rows import Unproven, edge_of, op_of, owner_of, row_rule, same_rows
from gradgauge.joint.rewrites.taylor import Direction, Index, Root, Taylor

_PEELED = ("View", "Squeeze", "Unsqueeze", "Select", "Slice")


@dataclass(frozen=True)
class _Gradient:
    """A result of `autograd.grad`."""

    tensor: Tensor
    root: Root
    coordinate: int


@dataclass(frozen=True)
class _Column:
    """A derivative that the function holds. `wanted` are those of the networks that it is made of."""

    root: Root
    index: Index
    wanted: Collection[tuple[Root, Index]]


class Rewriter(Interceptor):
    """Without a `plan`, it changes nothing."""

    def __init__(self, recorder: Recorder, plan: Plan | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._recorder, self._plan = recorder, plan
        self._coordinates: list[tuple[Edge, Tensor]] = []
        self._roots: dict[Hashable, Root] = {}
        self._gradients: dict[int, list[_Gradient]] = {}  # by the id of the tensor that owns their memory
        self._columns: dict[Edge, _Column] = {}
        self._taken: list[tuple[Tensor, _Column]] = []
        self._replaced: list[Tensor] = []
        self._results: list[Tensor] = []
        self._is_hopeless = False
        self._rule, self._moves, self._is_proven = cache(row_rule), cache(self._reaches), cache(self._proves)
        self._inner, self._batch = cache(self._columns_under), cache(self._derivatives)
        self._taylor = cache(lambda: Taylor(self._coordinates, self._rule, self._moves, self._known))

    def better_plan(self, outputs: Sequence[Tensor]) -> Plan | None:
        """A hook could change a reverse sweep, and a write to a gradient would not reach its columns."""
        gradients = (gradient.tensor for some in self._gradients.values() for gradient in some)
        is_written = any(self._recorder.binding(tensor).memory.written for tensor in gradients)
        if not self._taken or self._is_hopeless or self.hooks.any or is_written:
            return None
        is_used = self._read_by(outputs)
        return cheapest({n: column.wanted for n, (view, column) in enumerate(self._taken) if is_used(view)})

    def _number_of(self, tensor: Tensor) -> int:
        with compat.isolated():  # or reading a view would be recorded
            return self._recorder.value(tensor).number

    def _read_by(self, outputs: Sequence[Tensor]) -> Callable[[Tensor], bool]:
        recorder = self._recorder
        ends = [*(self._number_of(output) for output in outputs), *recorder.found.conditions]
        used = recorder.joint_graph.ancestry(ends)
        return lambda tensor: self._number_of(tensor) in used

    def require_finite(self, outputs: Sequence[Tensor]) -> int:
        """The modes meet NaN and infinity in different places, so the trace holds only without them.

        Returns:
            The number of the value that says so.
        """
        recorder = self._recorder
        if {recorder.binding(x).memory for x in outputs} & {
            recorder.binding(x).memory for x in self._replaced
        }:
            raise Unproven("the caller could differentiate a column in its gradient")
        watched = filter(self._read_by(outputs), (*self._results, *self._taylor().dropped))
        if not (is_finite := torch.stack([x.detach().sum() for x in watched]).sum().isfinite()):
            raise Unproven("a derivative is not finite")
        return self._number_of(is_finite)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is compat.grouped_mm and (made := by_groups(*args, **kwargs)) is not NotImplemented:
            return made
        if func is torch.autograd.grad:
            # A column is computed when it is taken, from the tensors that this call would free.
            made = super().call(func, args, {**kwargs, "retain_graph": True} if self._plan else kwargs)
            if type(made) is not tuple:  # gradients by name
                self._is_hopeless = True
                return made
            root = self._root(args[0], kwargs)
            return tuple(self._gradient(y, root, x, kwargs) for y, x in zip(made, args[1], strict=True))
        made = super().call(func, args, kwargs)
        if not (self._gradients and args and isinstance(args[0], Tensor) and self._gradients_in(args[0])):
            return made
        return tuple(map(self._if_column, made)) if type(made) is tuple else self._if_column(made)

    @contextmanager
    def _rewriting(self) -> Iterator[None]:
        self.is_rewriting = True
        try:
            with torch.enable_grad():
                yield
        finally:
            self.is_rewriting = False

    def _gradients_in(self, tensor: Tensor) -> list[_Gradient]:
        return self._gradients.get(id(owner_of(tensor)), [])

    def _root(self, outputs: Sequence[Any], options: dict[str, Any]) -> Root | None:
        seeds = options.get("grad_outputs")
        (seed, *_), y = seeds if isinstance(seeds, list | tuple) else [seeds], outputs[0]
        is_plain = len(outputs) == 1 and isinstance(y, Tensor) and y.dtype in (torch.float32, torch.float64)
        if (
            not is_plain
            or options.get("is_grads_batched")
            or compat.transforms_active()
            or compat.autocast_active()
        ):
            return None
        edge = edge_of(y)
        if not y.dim() and op_of(edge[0]) == "Sum":
            edge = edge[0].next_functions[0]
        if not compat.shape_at(*edge) or (seed is not None and seed.requires_grad):
            return None
        kept = seed if seed is None else seed.clone()  # a loop over outputs may fill one seed again and again
        return self._roots.setdefault(self._identity(edge, seed), Root(edge, y, kept))

    def _identity(self, edge: Edge, seed: Tensor | None) -> Hashable:
        """`u[:, 0]` is the same root each time that it is written."""
        steps: list[Any] = [seed if seed is None else self._number_of(seed)]
        while (op := op_of(edge[0])) in _PEELED:
            picked = [compat.saved(edge[0], name) for name in ("dim", "index", "start", "end", "step")]
            steps.append(repr([op, picked, compat.shape_at(*edge)]))
            edge = edge[0].next_functions[0]
        return edge, *steps

    def _gradient(self, made: Any, root: Root | None, target: Any, options: dict[str, Any]) -> Any:
        if not isinstance(target, Tensor) or self._gradients_in(target):
            self._is_hopeless = True  # its columns would no longer be computed from it
        if self._is_hopeless or root is None or made is None or target.dim() not in (1, 2):
            return made
        rows, *width = map(frozen, target.shape)
        if (
            rows == 1
            or not all(type(size) is int for size in width)
            or made.requires_grad != options["create_graph"]
        ):
            return made
        edges = [edge for edge, _ in self._coordinates]
        coordinate = edge_of(target)
        if coordinate not in edges:
            self._coordinates.append((coordinate, target))
        number = [*edges, coordinate].index(coordinate)
        if not (same_rows(compat.shape_at(*root.edge), target.shape) and self._proven(root, number)):
            return made
        if self._plan and self._plan.sweeps_back and not self._inner(root.edge):
            made = self._from_own_sweep(root, number) if made.requires_grad else made
        self._gradients.setdefault(id(owner_of(made)), []).append(_Gradient(made, root, number))
        return self._if_column(made)

    def _proven(self, root: Root, coordinate: int) -> bool:
        try:
            return self._is_proven(root.edge, coordinate)
        except RecursionError:
            return False

    def _from_own_sweep(self, root: Root, coordinate: int) -> Tensor:
        """Higher derivatives use its cotangents, so the backward then passes through a single sweep."""
        with self._rewriting():
            return self._taylor().cotangents(root)[self._coordinates[coordinate][0]].clone()

    def _if_column(self, view: Any) -> Any:
        if not isinstance(view, Tensor) or (view.requires_grad and not torch.is_grad_enabled()):
            return view
        for gradient in self._gradients_in(view) if tuple(map(frozen, view.shape[1:])) in ((), (1,)) else ():
            whole = gradient.tensor
            width, stride = (whole.shape[1], whole.stride(1)) if whole.dim() == 2 else (1, 0)
            places = [frozen(whole.storage_offset() + column * stride) for column in range(width)]
            is_alike = same_rows(view.shape, whole.shape) and frozen(view.stride(0)) == frozen(
                whole.stride(0)
            )
            if is_alike and places.count(offset := frozen(view.storage_offset())) == 1:
                return self._column(view, gradient, Direction(gradient.coordinate, (places.index(offset),)))
        return view

    def _column(self, view: Tensor, gradient: _Gradient, direction: Direction) -> Tensor:
        root, index = gradient.root, (direction,)
        inner = [x for column in self._inner(root.edge) for x in column.wanted]
        wanted = {(x, (*earlier, direction)) for x, earlier in inner} or {(root, index)}
        column = _Column(root, index, wanted)
        is_read = self._plan and len(self._taken) in self._plan.columns
        self._taken.append((view, column))
        if self._plan and is_read and (inner or not self._plan.sweeps_back):
            with self._rewriting():
                made = self._derivative(root, index)
                if made is None or made.requires_grad < view.requires_grad:
                    raise Unproven("a derivative is constant")
                made = made.expand(view.shape[0]).reshape(view.shape).clone()
            view = made if view.requires_grad else made.detach()
            self._replaced.append(gradient.tensor)
        if view.requires_grad:
            self._columns[edge_of(view)] = column
        return view

    def _derivative(self, root: Root, index: Index) -> Tensor | None:
        assert self._plan
        whole, place = (index, 0) if self._inner(root.edge) else self._plan.batched(index)
        return (self._batch(root, whole) or {place: None})[place]

    def _derivatives(self, root: Root, index: Index) -> Sequence[Tensor]:
        assert self._plan
        sweeps = self._plan.sweeps_back and len(index) > 1 and not self._inner(root.edge)
        made = (self._taylor().with_reverse_sweep if sweeps else self._taylor().forward)(root, index)
        self._results += [] if made is None else [made]
        return () if made is None else made.unbind()

    def _known(self, edge: Edge, index: Index) -> Any:
        if (column := self._columns.get(edge)) is None:
            return NotImplemented
        made = self._derivative(column.root, tuple(sorted((*column.index, *index))))
        return made if made is None else made.view(1, made.shape[0], *compat.shape_at(*edge)[1:])

    def _sources(self, edge: Edge) -> list[Edge]:
        return [source for source in edge[0].next_functions if source[0]]

    def _columns_under(self, edge: Edge) -> tuple[_Column, ...]:
        if edge in self._columns:
            return (self._columns[edge],)
        rows = (edge[0].next_functions[place] for place in self._rule(edge).places)
        return tuple({id(x): x for source in rows for x in self._inner(source)}.values())

    def _reaches(self, edge: Edge, coordinate: int) -> bool:
        sources = [self._columns[edge].root.edge] if edge in self._columns else self._sources(edge)
        return edge == self._coordinates[coordinate][0] or any(self._moves(x, coordinate) for x in sources)

    def _proves(self, edge: Edge, coordinate: int) -> bool:
        """Whether each row at this edge depends on the same row of the coordinate, and on no other."""
        if edge == self._coordinates[coordinate][0] or not self._moves(edge, coordinate):
            return True
        if edge in self._columns:
            return self._is_proven(self._columns[edge].root.edge, coordinate)
        return all(
            place in self._rule(edge).places and self._is_proven(source, coordinate)
            for place, source in enumerate(edge[0].next_functions)
            if source[0] and self._moves(source, coordinate)
        )
