"""Records the ops that reach PyTorch's dispatcher, below autograd, onto a joint graph.

The traced code holds fake tensors that alias and change as eager's would. Each is bound to some
memory and the views that lead from it, so a write anywhere gives the memory a new value, and the
joint graph stays functional.
"""

import numbers
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import sympy
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradgauge.base import compat
from gradgauge.base.compat import FakeTensor, OpOverload, example_of
from gradgauge.engines.base import Decompositions
from gradgauge.engines.ops import aten_op, aten_ops
from gradgauge.joint.ir import fake_kernels
from gradgauge.joint.ir.joint_graph import JointGraph, Value
from gradgauge.joint.ir.lines import Refusal, SourceLine, current_line, higher_order, refusal
from gradgauge.joint.ir.program import Scalar
from gradgauge.joint.ir.simplifying import simplified
from gradgauge.joint.ir.sizes import (
    Gaps,
    Order,
    dense_strides,
    inverse,
    leaves,
    mapped,
    order_of,
    strides_with,
)
from gradgauge.joint.record import functionalize
from gradgauge.joint.record.asserts import asserted, checks_its_data
from gradgauge.joint.record.functionalize import View
from gradgauge.joint.record.handlers import handled_line
from gradgauge.joint.record.quirks import (
    FACTORISING,
    MASKABLE,
    OWN_JVPS,
    RESPELT,
    RESTATED,
    with_traced_layout,
)
from gradgauge.joint.record.rng import Draws

aten = torch.ops.aten
_SAME = aten_ops("detach.default", "alias.default")
_RETYPING = aten_ops("view_as_real.default", "view_as_complex.default")
_OUTSIDE = "Move that step out of the compiled function"


@dataclass(eq=False)
class Memory:
    """What a tensor and its views share. `like` has its layout; `as_strided` makes it `addressed`.

    So does asking where it lies. `derivative` counts the backwards that had been begun when it was made.
    """

    value: Value
    like: Tensor
    derivative: int
    written: bool = False
    addressed: bool = False
    has_gaps: bool = False
    read_by_an_older_view: bool = False
    has_reshaped_view: bool = False


@dataclass(frozen=True)
class Binding:
    """`viewed` is the value that the memory had when the first of the `views` was taken."""

    recorder: "Recorder"
    memory: Memory
    views: tuple[View, ...] = ()
    viewed: Value | None = None

    def through(self, views: tuple[View, ...]) -> "Binding":
        return Binding(self.recorder, self.memory, views, self.viewed or self.memory.value)

    @property
    def is_older_than_a_write(self) -> bool:
        return self.viewed is not None and self.viewed is not self.memory.value


@dataclass
class Findings:
    """What a recording learnt besides the ops.

    Attributes:
        constants: Real tensors that were no input, and scalars, by the number of their value.
        guards: What was assumed of changing numbers, as Python source, and where.
        fixed: For each of those, the numbers whose values it takes.
        size_guards: Where the code depended on each symbolic size.
        comparisons: Each comparison of symbolic sizes that Python made, with its answer, as source.
        conditions: Values that Python looked at, with what it saw and where.
        differentiates: Whether autograd ran.
        untracked: Where an op first ran unseen by autograd on a tensor that requires grad. Forward mode
            does see such ops.
        literals: The memory of each tensor that was made from data, which may be a NumPy array's.
        has_handler: Whether an op ran under an `except`.
        asserts: The values that are true unless eager would raise, and where it would.
        checking: The results of the forward's ops whose own kernels may raise on their data.
        own_jvps: The ops whose forward mode does not follow from their backward, and where they ran.
    """

    constants: dict[int, Tensor | Scalar] = field(default_factory=dict)
    guards: dict[str, SourceLine | None] = field(default_factory=dict)
    fixed: dict[str, Collection[str]] = field(default_factory=dict)
    size_guards: dict[str, SourceLine] = field(default_factory=dict)
    comparisons: dict[str, None] = field(default_factory=dict)
    conditions: dict[int, tuple[Any, SourceLine | None]] = field(default_factory=dict)
    differentiates: bool = False
    untracked: list[SourceLine | None] = field(default_factory=list)
    literals: list[Memory] = field(default_factory=list)
    has_handler: bool = False
    asserts: list[tuple[int, SourceLine | None]] = field(default_factory=list)
    checking: list[list[int]] = field(default_factory=list)
    own_jvps: dict[str, SourceLine | None] = field(default_factory=dict)


class DataSource(Protocol):
    """Computes what fake tensors cannot tell."""

    def changes(self, value: Value) -> bool: ...

    def number(self, value: Value) -> Any: ...

    def integer(self, value: Value) -> Any: ...

    def size(self, source: str, example: int) -> Any: ...

    def results(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]: ...


class Recorder(compat.TorchDispatchMode):
    """While a forward is traced, `real_values` answers what depends on the data.

    `errors` are those that eager cannot have. They end a recording even if the traced code catches them.
    """

    def __init__(self, decompositions: Decompositions, asserts: bool = False) -> None:
        super().__init__()
        fake_kernels.register()
        self.mode = compat.new_fake_mode()
        self.joint_graph = JointGraph()
        self.found = Findings()
        self.real_values: DataSource | None = None
        self.errors: list[Exception] = []
        self.derivative = 0
        self.is_recording = False
        self.stand_ins: dict[int, Tensor] = {}
        self._decompositions = decompositions
        self._asserts = asserts
        self._depth = 0
        self._line: SourceLine | None = None
        self._lines: dict[int | None, SourceLine | None] = {}
        self._pass = self._thread = -1
        self._draws = Draws()
        self._measured: dict[str, list[Value]] = {}
        self._scalars: dict[str, Tensor] = {}
        self._view_is_stale = WeakIdKeyDictionary()

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._pass, self.is_recording, self._thread = compat.backward_pass(), True, threading.get_ident()
        try:
            with self._draws.continued(), compat.faking(self.mode), compat.eager_composites(), self:
                yield
            if self.errors:
                raise self.errors[0]
        finally:
            self.is_recording, self.errors = False, []

    def is_recording_here(self) -> bool:
        return self.is_recording and threading.get_ident() == self._thread

    def guard(self, source: str, fixes: Collection[str] = ()) -> bool:
        """Assume something of the changing numbers. False if that is nothing new."""
        if is_new := self.is_recording and source not in self.found.guards:
            self.found.guards[source], self.found.fixed[source] = current_line(), fixes
        return is_new

    def withdraw(self, source: str) -> None:
        del self.found.guards[source], self.found.fixed[source]

    def size_guard(self, guard: sympy.Basic) -> None:
        if isinstance(guard, sympy.Eq | sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge) and (
            line := current_line()
        ):
            for symbol in map(str, guard.free_symbols):
                if symbol not in self.found.size_guards or any(side.is_number for side in guard.args):
                    self.found.size_guards[symbol] = line

    def size(self, source: str, value: int) -> Any:
        return self.real_values and self.real_values.size(source, value)

    def scalar(self, source: str, value: Any) -> Tensor:
        """The input that holds a changing number."""
        if source not in self._scalars:
            scalar = Scalar(source, torch.int64 if isinstance(value, numbers.Integral) else torch.float64)
            with compat.isolated(), compat.no_function_modes():
                like = torch.empty((), dtype=scalar.dtype, device="cpu")
            self._scalars[source] = self.new_input((), None, like)
            self.found.constants[self.binding(self._scalars[source]).memory.value.number] = scalar
        return self._scalars[source]

    def changes(self, tensor: Tensor) -> bool:
        """Whether a tensor is likely to hold other values on the next call."""
        with compat.isolated(), compat.no_function_modes():
            return self.real_values is not None and self.real_values.changes(self.value(tensor))

    def with_gaps(self, dense: Tensor, gaps: Gaps) -> Tensor:
        """The same input, as the traced code sees it. The graph still takes a dense copy."""
        with compat.isolated(), compat.faking(self.mode), compat.no_function_modes():
            tensor = dense.new_empty_strided(dense.shape, strides_with(dense.shape, gaps))
        tensor.binding = self.binding(dense)  # type: ignore[attr-defined]
        self.binding(dense).memory.has_gaps = True
        return tensor

    def new_input(self, shape: Sequence[Any], order: Order, like: Tensor) -> Tensor:
        with compat.isolated(), compat.faking(self.mode), compat.no_function_modes():
            fake = torch.empty_strided(
                shape, dense_strides(shape, order), dtype=like.dtype, device=like.device
            )
            return self.holding(self.joint_graph.add_input(fake))

    def binding(self, tensor: Tensor) -> Binding:
        found = getattr(self._faked(tensor), "binding", None)
        if found is None or found.recorder is not self:
            cause = "it uses a tensor that an earlier trace left in a cache which gradgauge cannot see"
            raise refusal(cause, "Keep that cache on the module, or drop it")
        if self._view_is_stale.get(tensor):
            cause = "it uses a view whose base has since been reshaped in place, as by t_ or unsqueeze_"
            raise refusal(cause, "Use that op without the underscore")
        return found

    def value(self, tensor: Tensor) -> Value:
        """What a tensor holds now."""
        with compat.faking(self.mode), torch.no_grad(), compat.no_autocast():
            return self._read(tensor)

    def whole(self, memory: Memory) -> Tensor:
        """A tensor that is all of this memory, and unknown to autograd."""
        with compat.faking(self.mode):
            tensor = aten.detach.default(memory.like)
        tensor.binding = Binding(self, memory)
        return tensor

    def new_number(self) -> int:
        """That of an input which no op reads."""
        return self.joint_graph.add_input(self.joint_graph.values[0].fake).number

    def detached(self, tensor: Tensor) -> Tensor:
        with compat.faking(self.mode):
            return self.holding(self.value(tensor))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default or op.namespace == "profiler":
            return op(*args, **kwargs)
        if not self._depth:
            self._locate()
            if not (torch.is_grad_enabled() or self.found.untracked or self.derivative or op in _SAME):
                tracked = [x for x in leaves(args) if isinstance(x, Tensor) and x.requires_grad]
                self.found.untracked += [self._line] if tracked else []
        self._depth += 1
        try:
            with compat.no_function_modes():
                return self._dispatch(op, args, kwargs)
        except Refusal as refused:
            self.errors.append(refused)
            raise
        finally:
            self._depth -= 1

    def _locate(self) -> None:
        """A backward op gets the line of the forward op that it differentiates."""
        self._line = current_line()
        if compat.backward_pass() != self._pass:
            self.found.differentiates = True
            self._line = self._lines.get(compat.running_autograd_node()) or self._line
        self._lines.setdefault(compat.next_autograd_node() - 1, self._line)

    def _dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not isinstance(op, OpOverload):
            raise higher_order(op)
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default) and not isinstance(
            args[0], FakeTensor
        ):
            with compat.isolated():
                literal = args[0].clone()
            literal = self.holding(self._read(literal))
            self.found.literals.append(self.binding(literal).memory)
            return literal
        given, op = args, RESPELT.get(op, op)
        if op.overloadpacket in OWN_JVPS:
            self.found.own_jvps.setdefault(str(op.overloadpacket), self._line)
        args, kwargs = mapped(self._faked, args), mapped(self._faked, kwargs)
        if compat.is_composite(op) and op.namespace != "prim" and not op.name().startswith("aten::sym_"):
            with self:
                if (made := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return made
        if op in RESTATED:
            with self:
                if (made := RESTATED[op](op, *args, **kwargs)) is not NotImplemented:
                    return made
        if torch.Tag.inplace_view in op.tags:
            return self._view_in_place(op, given, kwargs)
        if functionalize.written(op):
            return self._write_op(op, args, kwargs)
        if op.is_view and isinstance(args[0], complex):  # how a backward conjugates a Python number
            with self:
                return op(torch.scalar_tensor(args[0], dtype=torch.complex128), *args[1:], **kwargs)
        if op.is_view:
            return self._view(op, args, kwargs)
        if torch.Tag.data_dependent_output in op.tags or not compat.schema(op).returns:
            return self._look(op, args, kwargs)
        if op in FACTORISING:
            with self:
                args = (with_traced_layout(args[0]), *args[1:])
        if (
            torch.Tag.dynamic_output_shape in op.tags
            and op not in MASKABLE
            and kwargs.get("output_size") is None
        ):
            return self._measure(op, args, kwargs)
        return self._compute(op, args, kwargs)

    def _measure(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """A backward that indexes with the forward's mask gets the forward's indices."""
        read = mapped(self._read, [args, kwargs])
        key = f"{op}{mapped(lambda leaf: leaf.number if isinstance(leaf, Value) else leaf, read)}"
        if key not in self._measured:
            if self.real_values is None:
                cause = f"{op.overloadpacket} has a size that depends on the data, in a backward"
                raise refusal(cause, "Keep every element and mask with torch.where")
            self._measured[key] = [self._read(fake) for fake in self.real_values.results(op, *read)]
        made = tuple(map(self.holding, self._measured[key]))
        return made if len(made) > 1 else made[0]

    def _compute(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        made = op(*args, **kwargs)
        tensors = [leaf for leaf in leaves(made) if isinstance(leaf, Tensor)]
        if not tensors:
            return made
        if any(tensor.layout != torch.strided for tensor in tensors):
            raise refusal(f"{op} makes a sparse tensor", "Use dense tensors and dense gradients")
        if any(example_of(size) is None for tensor in tensors for size in tensor.shape):
            raise refusal(
                f"the size of {op.overloadpacket}'s result depends on the data",
                "Compute it outside and pass it in, or keep every element and mask with torch.where",
            )
        if self._asserts:
            args = asserted(self, op, args, kwargs, tensors[0], self._line)
        values = self.apply(op, mapped(self._read, args), mapped(self._read, kwargs))
        if not self.derivative:
            self.found.has_handler = self.found.has_handler or bool(handled_line())
            if self._asserts and checks_its_data(op):
                self.found.checking.append([x.number for x in leaves(values) if isinstance(x, Value)])
        for tensor, value in zip(leaves(made), leaves(values), strict=True):
            if isinstance(tensor, Tensor) and value is not None:
                tensor.binding = Binding(self, Memory(value, tensor, self.derivative))  # type: ignore[attr-defined]
        return made

    def _view(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        made, parent = op(*args, **kwargs), self.binding(args[0])
        if op in _SAME:
            made.binding = parent
        elif op is aten.as_strided.default:  # it addresses the memory, whatever views led here
            if parent.views and args[0].requires_grad:  # beyond that view, it has tangents and no gradient
                self.found.own_jvps.setdefault(str(op.overloadpacket), self._line)
            geometry = (list(made.shape), list(made.stride()), made.storage_offset())
            view = View(op, geometry, {}, (), taken_of=parent.views)
            made.binding, parent.memory.addressed = parent.through((view,)), True
        else:
            if op is aten_op("_reshape_alias.default"):
                op, args = aten.view.default, args[:2]
            for tensor, view in zip(
                leaves(made), functionalize.single_views(op, args, kwargs, made), strict=True
            ):
                tensor.binding = parent.through((*parent.views, view))
        for tensor in leaves(made):
            self._view_is_stale[tensor] = False
        return made

    def _view_in_place(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Tensor:
        tensor = args[0]
        memory = self.binding(tensor).memory
        is_input = any(self._faked(tensor) is held for held in self.stand_ins.values())
        if op.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_) or is_input:
            raise refusal(
                f"{op} changes the shape or memory of a tensor", "Use the op without the underscore"
            )
        # After `torch.view_as_real(z).t_()`, a write makes eager's gradient lose the transpose.
        if tensor.requires_grad and any(view.op in _RETYPING for view in self.binding(tensor).views):
            raise refusal(f"{op} reshapes a view that has another dtype than its base", "Drop the underscore")
        # Autograd would rebuild the history of such a view by replaying its ops on the new shape.
        for view in list(self._view_is_stale):
            self._view_is_stale[view] |= view.requires_grad and compat.view_base(view) is tensor
        memory.has_reshaped_view |= compat.view_base(tensor) is not None and not self.derivative
        if memory.like is tensor:
            memory.like = aten.alias.default(tensor)
        tensor.binding = self._view(functionalize.functional_variant(op), args, kwargs).binding
        return op(*args, **kwargs)

    def _write_op(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        args = functionalize.with_defaults(op, args)
        named = functionalize.by_name(op, args, kwargs)
        targets = leaves([named[name] for name in functionalize.written(op)])
        # After `v = x.view(2, 2).t_(); v.mul_(2)`, autograd replays a fake view's ops without the `t_`.
        is_tracked = any(isinstance(x, Tensor) and x.requires_grad for x in leaves(named))
        if is_tracked and any(self.binding(target).memory.has_reshaped_view for target in targets):
            cause = "it writes to a tensor after a view of it was reshaped in place, as by t_ or unsqueeze_"
            raise refusal(cause, "Use that op without the underscore")
        returns = compat.schema(op).returns
        outs = {argument.name for argument in compat.schema(op).arguments if argument.is_out}
        with self:
            made = leaves(
                functionalize.functional_variant(op)(
                    *args, **{k: v for k, v in kwargs.items() if k not in outs}
                )
            )
            fresh, news = made[: -len(targets)], made[-len(targets) :]
            news = [new.to(target.dtype) for target, new in zip(targets, news, strict=True)]
        for target, new in zip(targets, news, strict=True):
            if target.shape != new.shape:
                raise refusal(
                    f"{op} resizes the tensor that it writes to", "Use the op's result in place of out="
                )
            self._write(target, self._read(new))
        results = fresh or targets[: len(returns)]
        return None if not results else results[0] if len(returns) == 1 else tuple(results)

    def _look(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Ops that bring data into Python, or raise on it. Their answer becomes a condition."""
        with self:
            if op is aten_op("_local_scalar_dense.default") or op.overloadpacket is aten_op("_assert_async"):
                seen = args[0]
            elif op is aten_op("_linalg_check_errors.default"):
                seen = (args[0] == 0).all()
            elif op is aten.equal.default:
                if args[0].shape != args[1].shape:
                    return False
                seen = (args[0] == args[1]).all()
            elif op is aten.allclose.default:
                seen = torch.isclose(*args, **kwargs).all()
            elif op.overloadpacket in aten_ops("_assert_tensor_metadata", "_assert_scalar"):
                return op(*args, **kwargs) if op.overloadpacket is aten_op("_assert_scalar") else None
            else:
                raise refusal(f"{op} acts outside the graph", _OUTSIDE)
        if self.real_values is None:
            raise refusal("a backward reads a tensor's value in Python", "Use torch.where in its place")
        value = self._read(seen)
        if (
            op is aten_op("_local_scalar_dense.default")
            and (size := self.real_values.integer(value)) is not None
        ):
            return size
        answer = self.real_values.number(value)
        self.found.conditions[value.number] = (answer, self._line)
        return answer if compat.schema(op).returns else None

    def apply(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record an op on values, or what the engine would have in its place."""
        if draw := self._draws.name(op, args, kwargs):
            return self.joint_graph.add(op, args, kwargs, self._line, draw)
        if op is aten.view.default:
            args = [self.joint_graph.reshaped_from(args[0]), *args[1:]]
        if (simpler := simplified(self.joint_graph, op, args, kwargs, self.apply)) is not None:
            return simpler
        if op in self._decompositions and op is not aten.view.default:
            held = mapped(
                lambda leaf: self.holding(leaf) if isinstance(leaf, Value) else leaf, [args, kwargs]
            )
            asserts, self._asserts = self._asserts, False  # the op itself has been checked
            try:
                with self:
                    made = self._decompositions[op](*held[0], **held[1])
            finally:
                self._asserts = asserts
            if made is not NotImplemented:
                return mapped(self._read, made)
        return self.joint_graph.add(op, args, kwargs, self._line)

    def _faked(self, leaf: Any) -> Any:
        """A real tensor that the traced code got hold of becomes one more input."""
        if not isinstance(leaf, Tensor) or isinstance(leaf, FakeTensor):
            return leaf
        if leaf.requires_grad:
            cause = "it uses a tensor that requires grad and that gradgauge cannot reach from the function"
            raise refusal(cause, "Pass it as an argument, or keep it on a module")
        if id(leaf) not in self.stand_ins:
            self.stand_ins[id(leaf)] = fake = self.new_input(leaf.shape, order_of(leaf), leaf)
            memory = self.binding(fake).memory
            self.found.constants[memory.value.number], memory.derivative = leaf, 0
        return self.stand_ins[id(leaf)]

    def holding(self, value: Value) -> Tensor:
        """A tensor with memory of its own that holds `value`."""
        tensor = aten.detach.default(value.fake)
        tensor.binding = Binding(self, Memory(value, value.fake, self.derivative))
        return tensor

    def _path(self, binding: Binding) -> list[Value]:
        """The memory's value, and that of each view on the way."""
        path = [binding.memory.value]
        for view in binding.views:
            if view.op is aten.as_strided.default:
                path[-1] = self._dense(path[-1], order_of(binding.memory.like))
            path.append(self.apply(view.op, [path[-1], *view.args], view.kwargs))
        return path

    def _dense(self, value: Value, order: Order) -> Value:
        dims = list(order or range(value.fake.dim()))
        permuted = self.apply(aten.permute.default, [value, dims], {})
        copy = self.joint_graph.add(
            aten.clone.default, [permuted], {"memory_format": torch.contiguous_format}, self._line
        )
        return self.apply(aten.permute.default, [copy, inverse(dims)], {})

    def _read(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        binding = self.binding(leaf)
        binding.memory.read_by_an_older_view |= binding.is_older_than_a_write
        return self._path(binding)[-1]

    def _write(self, tensor: Tensor, new: Value) -> None:
        binding = self.binding(tensor)
        if binding.memory.derivative != self.derivative:
            raise refusal("its backward changes a tensor of the forward's in place", _OUTSIDE)
        for view, parent in reversed(list(zip(binding.views, self._path(binding), strict=False))):
            new = functionalize.written_through(view, parent, new, self.apply)
        binding.memory.value, binding.memory.written = new, True
